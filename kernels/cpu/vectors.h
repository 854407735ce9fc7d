// One vector of 32-bit lanes, loaded from or stored to a narrower type. `cpu/cpu.h` includes this.
//
// A C compiler does not find these instructions for itself, and <immintrin.h> takes longer to parse
// than a kernel takes to compile.
#ifndef KERNELS_CPU_VECTORS_H
#define KERNELS_CPU_VECTORS_H

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

enum { LANES = VECTOR_BYTES / 4, CACHE_LINE = 64 };

typedef float Floats __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef i32 Ints __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

typedef union {
  Floats all;
  float v[LANES];
} FloatLanes;

typedef union {
  Ints all;
  i32 v[LANES];
} IntLanes;

#if VECTOR_BYTES == 64
#define INTERLEAVED(i)                                                                             \
  i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, i + 4, i + 20, i + 5, i + 21, i + 6,     \
      i + 22, i + 7, i + 23
#elif VECTOR_BYTES == 32
#define INTERLEAVED(i) i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11
#else
#define INTERLEAVED(i) i, i + 4, i + 1, i + 5
#endif

// Half of the lanes of `a` and of `b` in turn, from lane `first` on.
#ifdef __clang__
#define INTERLEAVE(a, b, first) __builtin_shufflevector(a, b, INTERLEAVED(first))
#else
#define INTERLEAVE(a, b, first) __builtin_shuffle(a, b, (Ints){INTERLEAVED(first)})
#endif

// Transposes a square of lanes, by log2(LANES) perfect shuffles.
DEVICE void transpose_lanes(Ints square[LANES]) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Ints before[LANES];
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) before[i] = square[i];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      square[2 * i] = INTERLEAVE(before[i], before[i + LANES / 2], 0);
      square[2 * i + 1] = INTERLEAVE(before[i], before[i + LANES / 2], LANES / 2);
    }
  }
}

// The sum of an array. Four vectors of partial sums hide the latency of an addition, and
// leave each lane only a few terms.
#define DEFINE_SUM(T)                                                                              \
  DEVICE T sum_##T##s(const T* terms, ix count) {                                                  \
    typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));    \
    typedef T Narrow __attribute__((vector_size(16), aligned(sizeof(T)), may_alias));              \
    const ix width = VECTOR_BYTES / sizeof(T);                                                     \
    const Vector *next = (const Vector*)terms, *end = next + (ux)count / width;                    \
    T total = 0;                                                                                   \
    for (ix at = count & -width; at < count; at++)                                                 \
      total += terms[at];                                                                          \
    if (next == end) return total;                                                                 \
    Vector a = {0}, b = {0}, c = {0}, d = {0};                                                     \
    for (; end - next >= 4; next += 4)                                                             \
      a += next[0], b += next[1], c += next[2], d += next[3];                                      \
    for (; next < end; next++)                                                                     \
      a += *next;                                                                                  \
    Vector sums = (a + b) + (c + d);                                                               \
    Narrow folded = ((Narrow*)&sums)[0];                                                           \
    UNROLL for (int i = 1; i < VECTOR_BYTES / 16; i++) folded += ((Narrow*)&sums)[i];              \
    UNROLL for (int i = 0; i < 16 / sizeof(T); i++) total += folded[i];                            \
    return total;                                                                                  \
  }
DEFINE_SUM(float)
DEFINE_SUM(double)

// `count` is a constant: 4, 8 or 16, and at most LANES. The modifiers x and t name the first 4 and
// the first 8 lanes of a register.
#define DEFINE_LOAD(T, Lanes, Wide, instruction)                                                   \
  DEVICE Lanes load_##T(const T* from, int count) {                                                \
    Wide x;                                                                                        \
    if (count == 4) __asm__(instruction " %1, %x0" : "=v"(x) : "m"(*(const T(*)[4])from));         \
    else if (count == 8) __asm__(instruction " %1, %t0" : "=v"(x) : "m"(*(const T(*)[8])from));    \
    else __asm__(instruction " %1, %0" : "=v"(x) : "m"(*(const T(*)[LANES])from));                 \
    return (Lanes){x};                                                                             \
  }

#define DEFINE_STORE(T, Lanes, instruction)                                                        \
  DEVICE void store_##T(T* to, Lanes x, int count) {                                               \
    if (count == 4) __asm__(instruction " %x1, %0" : "=m"(*(T(*)[4])to) : "v"(x.all));             \
    else if (count == 8) __asm__(instruction " %t1, %0" : "=m"(*(T(*)[8])to) : "v"(x.all));        \
    else __asm__(instruction " %1, %0" : "=m"(*(T(*)[LANES])to) : "v"(x.all));                     \
  }

#define DEFINE_PLAIN_LOAD(T, Lanes, convert)                                                       \
  DEVICE Lanes load_##T(const T* from, int count) {                                                \
    Lanes x = {0};                                                                                 \
    SIMD for (int l = 0; l < count; l++) x.v[l] = convert(from[l]);                                \
    return x;                                                                                      \
  }

#define DEFINE_PLAIN_STORE(T, Lanes, convert)                                                      \
  DEVICE void store_##T(T* to, Lanes x, int count) {                                               \
    SIMD for (int l = 0; l < count; l++) to[l] = convert(x.v[l]);                                  \
  }

#if defined(__AVX2__)
DEFINE_LOAD(half, FloatLanes, Floats, "vcvtph2ps")
DEFINE_LOAD(i8, IntLanes, Ints, "vpmovsxbd")
DEFINE_LOAD(u8, IntLanes, Ints, "vpmovzxbd")
DEFINE_LOAD(i16, IntLanes, Ints, "vpmovsxwd")
DEFINE_STORE(half, FloatLanes, "vcvtps2ph $0,")
#else
DEFINE_PLAIN_LOAD(half, FloatLanes, half_to_float)
DEFINE_PLAIN_LOAD(i8, IntLanes, (i32))
DEFINE_PLAIN_LOAD(u8, IntLanes, (i32))
DEFINE_PLAIN_LOAD(i16, IntLanes, (i32))
DEFINE_PLAIN_STORE(half, FloatLanes, float_to_half)
#endif

#if defined(__AVX512F__)
DEFINE_STORE(i8, IntLanes, "vpmovdb")
DEFINE_STORE(u8, IntLanes, "vpmovdb")
DEFINE_STORE(i16, IntLanes, "vpmovdw")
#elif defined(__AVX2__)
// Each half of the vector gathers its lanes' low bytes, and then the halves are joined.
DEVICE void store_u8(u8* to, IntLanes x, int count) {
  Ints bytes;
  __asm__("vpshufb %2, %1, %0" : "=v"(bytes) : "v"(x.all), "v"(0x0c080400 - (Ints){0}));
  __asm__("vpermd %0, %1, %0" : "+v"(bytes) : "v"((Ints){0, 4}));
  if (count == 4) __asm__("vmovd %x1, %0" : "=m"(*(u8(*)[4])to) : "v"(bytes));
  else __asm__("vmovq %x1, %0" : "=m"(*(u8(*)[8])to) : "v"(bytes));
}
DEVICE void store_i8(i8* to, IntLanes x, int count) { store_u8((u8*)to, x, count); }
DEFINE_PLAIN_STORE(i16, IntLanes, (i16))
#else
DEFINE_PLAIN_STORE(i8, IntLanes, (i8))
DEFINE_PLAIN_STORE(u8, IntLanes, (u8))
DEFINE_PLAIN_STORE(i16, IntLanes, (i16))
#endif

DEFINE_PLAIN_STORE(i32, IntLanes, (i32))

// A bf16 is the upper half of a float.
DEVICE FloatLanes load_bf16(const bf16* from, int count) {
  return (FloatLanes){(Floats)(load_i16((const i16*)from, count).all << 16)};
}

DEVICE void store_bf16(bf16* to, FloatLanes x, int count) {
  IntLanes rounded = {0};
  SIMD for (int l = 0; l < count; l++)
    rounded.v[l] = round_to_bf16(x.v[l]);
  store_i16((i16*)to, rounded, count);
}

#endif

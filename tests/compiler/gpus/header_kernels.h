// Uses all that an architecture's header offers.

// c = a b', for 16 x 32 operands that go through shared memory with their chunks swizzled.
template <class T> DEVICE void product(const T* a, const T* b, float* c) {
  using Core = MmaAtom<T>;
  constexpr int DEPTH = 32, CHUNK = 16 / sizeof(T), CHUNKS = DEPTH / CHUNK;
  T* tiles = reinterpret_cast<T*>(shared_memory());
  auto at = [=](int row, int k) DEVICE_LAMBDA {
    return tiles + row * DEPTH + (k / CHUNK ^ row % CHUNKS) * CHUNK + k % CHUNK;
  };
  int lane = thread_index();
  for (int i = lane; i < 16 * CHUNKS; i += WARP_SIZE) {
    int row = i / CHUNKS, k = i % CHUNKS * CHUNK;
    store_chunk(at(row, k), load_chunk<false>(a, row * DEPTH + k, true));
    store_chunk(at(16 + row, k), load_chunk<false>(b, row * DEPTH + k, row < 15));
  }
  barrier();
  typename Core::C sum = {};
  UNROLL for (int step = 0; step < DEPTH; step += Core::K) {
    auto left = Core::load_a([=](int row, int k) { return at(row, step + k); }, lane);
    auto right = Core::load_b([=](int row, int k) { return at(16 + row, step + k); }, lane);
    Core::multiply_add(sum, left, right);
  }
  UNROLL for (int i = 0; i < Core::COUNT; i++)
    c[Core::row(lane, i) * 16 + Core::column(lane, i)] = sum.v[i];
}

#if HALF_CORES
KERNEL(WARP_SIZE) half_product(const half* a, const half* b, float* c) { product(a, b, c); }
#endif

#if TRANSPOSING_LOADS
// c = a b, for 16 x 16 operands.
KERNEL(WARP_SIZE) transposed_product(const half* a, const half* b, float* c) {
  using Core = MmaAtom<half>;
  half* tiles = reinterpret_cast<half*>(shared_memory());
  int lane = thread_index();
  await_previous_kernel();
  allow_next_kernel();
  for (int i = lane; i < 256; i += WARP_SIZE)
    tiles[i] = a[i], tiles[256 + i] = b[i];
  barrier();
  Core::C sum = {};
  auto left = Core::load_a([=](int row, int k) { return tiles + row * 16 + k; }, lane);
  auto right =
      Core::load_b_transposed([=](int k, int n) { return tiles + 256 + k * 16 + n; }, lane);
  Core::multiply_add(sum, left, right);
  UNROLL for (int i = 0; i < Core::COUNT; i++)
    c[Core::row(lane, i) * 16 + Core::column(lane, i)] = sum.v[i];
}
#endif

#if GROUP_CORES
// c = a b', for a of 64 x 64 and b of N x 64. Only the first `Awaited` 16s of k reach c.
template <int N, int Awaited = 4>
DEVICE void group_product(const half* a, const half* b, float* c) {
  using Core = WarpgroupAtom<half, N>;
  char* tiles = shared_memory();
  for (int i = thread_index(); i < (64 + N) * 8; i += 128) {
    int row = i / 8, chunk = i % 8;
    copy16(tiles + row * 128 + (chunk ^ row % 8) * 16, i < 512 ? a + i * 8 : b + (i - 512) * 8,
           true);
  }
  copy_commit();
  copy_wait<0>();
  fence_async_shared();
  barrier();
  typename Core::C sum = {};
  UNROLL for (float& each : sum.v)
    Core::pin(each);
  group_begin();
  UNROLL for (int step = 0; step < 4; step++) {
    Core::multiply_add(sum, tiles + 32 * step, tiles + 64 * 128 + 32 * step);
    group_commit();
  }
  group_wait<4 - Awaited>();
  UNROLL for (float& each : sum.v)
    Core::pin(each);
  UNROLL for (int i = 0; i < Core::COUNT; i++)
    c[Core::row(thread_index(), i) * N + Core::column(thread_index(), i)] = sum.v[i];
  group_wait<0>();
}

#define GROUP_PRODUCT(name, ...)                                                                   \
  KERNEL(128) name(const half* a, const half* b, float* c) { group_product<__VA_ARGS__>(a, b, c); }
GROUP_PRODUCT(n32_product, 32)
GROUP_PRODUCT(n64_product, 64)
GROUP_PRODUCT(n96_product, 96)
GROUP_PRODUCT(n128_product, 128)
GROUP_PRODUCT(n192_product, 192)
GROUP_PRODUCT(n256_product, 256)
GROUP_PRODUCT(early_product, 32, 3)
#endif

#if FLOAT_CORES
KERNEL(WARP_SIZE) float_product(const float* a, const float* b, float* c) { product(a, b, c); }
#endif

KERNEL(128) exchange(i64* wide, u8* narrow, u64* votes) {
  int i = thread_index();
  wide[i] = shuffle_xor(wide[i], WARP_SIZE / 2 + 1);
  narrow[i] = shuffle(narrow[i], 5);
  u64 mask = ballot(i % 3 == 0);
  votes[2 * i] = mask;
  votes[2 * i + 1] = popcount(mask);
}

KERNEL(64) count(float* sum, u64* total, u32* winner) {
  i32* local = reinterpret_cast<i32*>(shared_memory());
  if (thread_index() == 0) *local = 0;
  barrier();
  atomic_add(local, 1);
  atomic_add(sum, 0.5f);
  barrier();
  if (thread_index() != 0) return;
  atomic_add(total, static_cast<u64>(*local * block_count() + block_index()));
  if (atomic_cas(winner, 0u, 7u) == 0) atomic_add(winner + 1, 1u);
}

KERNEL(256) convert(const float* floats, half* rounded, const half* halves, float* widened, i64 n) {
  int i = block_index() * 256 + thread_index();
  if (i >= n) return;
  rounded[i] = float_to_half(floats[i]);
  widened[i] = half_to_float(halves[i]);
}

KERNEL(64) functions(float* x, double* y) {
  float v = x[0];
  double w = y[0];
  x[0] = fmaf(expf(v), sqrtf(v), powf(v, 1.5f)) + erff(v) + tanhf(v) + rintf(v) + fmodf(v, 0.3f);
  x[1] = fast_exp2(v) + fast_reciprocal(v);
  y[0] = fma(exp(w), sqrt(w), pow(w, 1.5)) + erf(w) + tanh(w) + rint(w) + fmod(w, 0.3);
}

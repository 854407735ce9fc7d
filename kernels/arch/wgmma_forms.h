// The forms of wgmma that attention and packed weights add to a GEMM's. The simulator has
// sim/wgmma_forms.h in its place.
#pragma once

#include "arch/wgmma.h"

namespace isa {

// The instruction names each accumulator register. These macros list them in sixteens, and the
// inputs follow, so their numbers depend on N.
// clang-format off
#define FARM_D_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FARM_D_32 FARM_D_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FARM_D_48 FARM_D_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FARM_D_64 FARM_D_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FARM_D_96 FARM_D_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FARM_D_128 FARM_D_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// wgmma_overwrite sets d = a * b, whatever d held, from K-major tiles in shared memory.
// wgmma_from_registers adds a * b to d, with A in registers and a K-major B in shared memory.
// wgmma_transposed_b does the same with an N-major B.
#define FARM_WGMMA_FORMS(N, list, i0, i1, i2, i3, i4, ...) \
  template <class T> DEVICE void wgmma_overwrite(float (&d)[N / 2], u64 a, u64 b) { \
    FARM_MATRIX_ASM(T, "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32", " {" list "}, " \
                    "%" #i0 ", %" #i1 ", 0, 1, 1, 0, 0;" \
                    : __VA_ARGS__ : "l"(a), "l"(b) : "memory"); \
  } \
  template <class T> \
  DEVICE void wgmma_from_registers(float (&d)[N / 2], const Words<4>& a, u64 b) { \
    FARM_MATRIX_ASM(T, "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32", " {" list "}, " \
                    "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", 1, 1, 1, 0;" \
                    : __VA_ARGS__ \
                    : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]), "l"(b) : "memory"); \
  } \
  template <class T> DEVICE void wgmma_transposed_b(float (&d)[N / 2], const Words<4>& a, u64 b) { \
    FARM_MATRIX_ASM(T, "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32", " {" list "}, " \
                    "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", 1, 1, 1, 1;" \
                    : __VA_ARGS__ \
                    : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]), "l"(b) : "memory"); \
  }
FARM_WGMMA_FORMS(32, FARM_D_16, 16, 17, 18, 19, 20, FARM_16(0))
FARM_WGMMA_FORMS(64, FARM_D_32, 32, 33, 34, 35, 36, FARM_32(0))
FARM_WGMMA_FORMS(96, FARM_D_48, 48, 49, 50, 51, 52, FARM_32(0), FARM_16(32))
FARM_WGMMA_FORMS(128, FARM_D_64, 64, 65, 66, 67, 68, FARM_32(0), FARM_32(32))
FARM_WGMMA_FORMS(192, FARM_D_96, 96, 97, 98, 99, 100, FARM_32(0), FARM_32(32), FARM_32(64))
FARM_WGMMA_FORMS(256, FARM_D_128, 128, 129, 130, 131, 132,
                     FARM_32(0), FARM_32(32), FARM_32(64), FARM_32(96))
// clang-format on

} // namespace isa

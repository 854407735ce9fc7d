// The form of wgmma that takes its A operand from registers. The simulator has
// sim/wgmma_registers.h in its place.
#pragma once

#include "arch/wgmma.h"

namespace isa {

// The instruction names each accumulator register. These macros list them in sixteens, and the
// inputs follow, so their numbers depend on N.
// clang-format off
#define FARM_RS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FARM_RS_32 FARM_RS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FARM_RS_48 FARM_RS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FARM_RS_64 FARM_RS_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FARM_RS_96 FARM_RS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FARM_RS_128 FARM_RS_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// d = a * b, plus d if ACCUMULATE. B is K-major in shared memory, or N-major if TRANSPOSED.
#define FARM_WGMMA_RS(N, list, inputs, ...) \
  template <bool ACCUMULATE, bool TRANSPOSED> \
  DEVICE void wgmma_m64k16(float (&d)[N / 2], const Words<4>& a, u64 b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" list "}, " inputs \
                 : __VA_ARGS__ \
                 : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]), "l"(b), \
                   "n"(int{ACCUMULATE}), "n"(int{TRANSPOSED}) \
                 : "memory"); \
  }
FARM_WGMMA_RS(32, FARM_RS_16, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22;", FARM_16(0))
FARM_WGMMA_RS(64, FARM_RS_32, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38;", FARM_32(0))
FARM_WGMMA_RS(96, FARM_RS_48, "{%48,%49,%50,%51}, %52, %53, 1, 1, %54;", FARM_32(0), FARM_16(32))
FARM_WGMMA_RS(128, FARM_RS_64, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70;", FARM_32(0), FARM_32(32))
FARM_WGMMA_RS(192, FARM_RS_96, "{%96,%97,%98,%99}, %100, %101, 1, 1, %102;",
              FARM_32(0), FARM_32(32), FARM_32(64))
FARM_WGMMA_RS(256, FARM_RS_128, "{%128,%129,%130,%131}, %132, %133, 1, 1, %134;",
              FARM_32(0), FARM_32(32), FARM_32(64), FARM_32(96))
// clang-format on

} // namespace isa

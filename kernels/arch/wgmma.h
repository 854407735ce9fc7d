// Hopper's warpgroup instructions. The simulator has sim/wgmma.h in its place.
#pragma once

#include "arch/ptx.h"

namespace isa {

DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// The instruction names each of its registers. These list them in sixteens.
// clang-format off
#define FARM_LIST_1 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define FARM_LIST_2 FARM_LIST_1 \
  ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define FARM_LIST_3 FARM_LIST_2 \
  ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"
#define FARM_LIST_4 FARM_LIST_3 \
  ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define FARM_LIST_5 FARM_LIST_4 \
  ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"
#define FARM_LIST_6 FARM_LIST_5 \
  ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"
#define FARM_LIST_7 FARM_LIST_6 \
  ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"
#define FARM_LIST_8 FARM_LIST_7 \
  ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"
#define FARM_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FARM_16(i) FARM_4(i), FARM_4(i + 4), FARM_4(i + 8), FARM_4(i + 12)
#define FARM_32(i) FARM_16(i), FARM_16(i + 16)

// The descriptors count as outputs only so that they come first, and have the same numbers always.
#define FARM_WGMMA(N, list, ...) \
  template <class T> DEVICE void wgmma_m64k16(float (&d)[N / 2], u64 a, u64 b) { \
    FARM_MATRIX_ASM(T, "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32", \
                    " {" list "}, %0, %1, 1, 1, 1, 0, 0;" \
                    : "+l"(a), "+l"(b), __VA_ARGS__ : : "memory"); \
  }
FARM_WGMMA(32, FARM_LIST_1, FARM_16(0))
FARM_WGMMA(64, FARM_LIST_2, FARM_32(0))
FARM_WGMMA(96, FARM_LIST_3, FARM_32(0), FARM_16(32))
FARM_WGMMA(128, FARM_LIST_4, FARM_32(0), FARM_32(32))
FARM_WGMMA(160, FARM_LIST_5, FARM_32(0), FARM_32(32), FARM_16(64))
FARM_WGMMA(192, FARM_LIST_6, FARM_32(0), FARM_32(32), FARM_32(64))
FARM_WGMMA(256, FARM_LIST_8, FARM_32(0), FARM_32(32), FARM_32(64), FARM_32(96))
// clang-format on

} // namespace isa

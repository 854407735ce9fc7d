// The generated code that finishes a GEMM's results, as the tiled kernels call it.
//
// The hook has two stages. `hook(batch, row, column / LANES)` loads what LANES neighbouring results
// need, such as a bias and a residual. It returns a function that takes their accumulators, and
// computes and stores them. The assembler moves no load above a store, so an epilogue starts
// several first stages before it calls a second. Otherwise each would wait for memory in turn.
#pragma once

#include "gpu/gpu.h"

// Holds a hook's second stage. That is a lambda, which has no default constructor and no
// assignment.
template <class Hook> union LoadedHook {
  typedef decltype((*static_cast<Hook*>(nullptr))(0, 0, 0)) Lambda;
  Lambda finish;

  DEVICE LoadedHook() {}
  DEVICE LoadedHook(Lambda lambda) : finish(lambda) {}
  static DEVICE void* operator new(decltype(sizeof 0), LoadedHook* place) { return place; }
  DEVICE void set(Lambda lambda) { new (this) LoadedHook(lambda); }
};

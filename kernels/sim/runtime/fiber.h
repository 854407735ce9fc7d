// Stacks, and switching between them.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && !defined(FARM_PORTABLE_FIBERS)

// swapcontext makes a system call for the signal mask, which costs far more than the switch.
extern "C" void farm_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type farm_switch_stack, @function
farm_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace sim {

class Fiber {
public:
  // `body` never returns.
  void prepare(char* stack, std::size_t bytes, void (*body)()) {
    // From the top: body's own return address, body, and the six registers that a switch pops.
    auto top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(body);
    pointer_ = top - 8;
  }
  void switch_to(Fiber& next) { farm_switch_stack(&pointer_, next.pointer_); }

private:
  void* pointer_;
};

} // namespace sim

#else

#include <ucontext.h>

namespace sim {

class Fiber {
public:
  void prepare(char* stack, std::size_t bytes, void (*body)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = bytes;
    context_.uc_link = nullptr;
    makecontext(&context_, body, 0);
  }
  void switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

private:
  ucontext_t context_;
};

} // namespace sim

#endif

// wgmma, from the PTX ISA. Each wave does its 16 rows of a product as late as it may: at the wait.
#pragma once

#include "sim/runtime/instructions.h"

namespace sim {

// A matrix in shared memory with k contiguous, as its 64-bit descriptor gives it.
class SharedMatrix {
public:
  explicit SharedMatrix(u64 descriptor)
      : start_((descriptor & 0x3fff) << 4), stride_((descriptor >> 32 & 0x3fff) << 4) {
    if (descriptor >> 62 != 1 || descriptor >> 49 & 7)
      trap("gives wgmma a descriptor with another swizzle than 128 bytes, or a base offset");
    if (start_ % 1024 > 128 - 32 || start_ % 32)
      trap("gives wgmma a tile at byte %llu of shared memory, which is misaligned", start_);
  }

  // Sixteen halves of a row. The whole warpgroup counts as their reader.
  void read_row(int row, float* to, int step) const {
    for (int chunk = 0; chunk < 2; chunk++) {
      u64 offset = start_ + row / 8 * stride_ + row % 8 * 128 + chunk * 16;
      offset ^= (offset >> 7 & 7) << 4;
      if (offset + 16 > shared_bytes)
        trap_bounds(reinterpret_cast<u64>(shared) + offset, 16, Access::read);
      mark_shared(offset, 16, Access::read, SEVERAL);
      auto halves = reinterpret_cast<const u16*>(shared + offset);
      for (int k = 0; to && k < 8; k++) to[(chunk * 8 + k) * step] = HALVES.values[halves[k]];
    }
  }

private:
  u64 start_;
  u64 stride_;
};

struct GroupProduct {
  int n;
  SharedMatrix a, b;
  int first_row;
  int group;
  float* sums[32]; // of each lane

  void mark_operands() const {
    for (int i = 0; i < 16; i++) a.read_row(first_row + i, nullptr, 0);
    for (int j = 0; j < n; j++) b.read_row(j, nullptr, 0);
  }

  void carry_out() const {
    constexpr int WIDEST = 256;
    float left[16], right[16][WIDEST];
    for (int j = 0; j < n; j++) b.read_row(j, &right[0][j], WIDEST);
    for (int i = 0; i < 16; i++) {
      a.read_row(first_row + i, left, 1);
      float row[WIDEST] = {};
      for (int k = 0; k < 16; k++)
        for (int j = 0; j < n; j++) row[j] += left[k] * right[k][j];
      for (int j = 0; j < n; j++)
        sums[4 * (i % 8) + j % 8 / 2][4 * (j / 8) + 2 * (i / 8) + j % 2] += row[j];
    }
  }
};

struct ProductQueue {
  std::vector<GroupProduct> pending;
  int groups;
  bool is_fenced;
};

static ProductQueue product_queues[MAX_THREADS / 32];

static ProductQueue& products_of(const Thread& thread) { return product_queues[thread.index / 32]; }

static void forget_products() {
  for (int first = 0; first < launch.threads; first += 32) product_queues[first / 32] = {};
}

struct IssueProduct {
  static constexpr const char* NAME = "wgmma";
  int n;
  float* sums;
  u64 a, b;

  static void execute(Thread* lanes) {
    ProductQueue& queue = products_of(*lanes);
    if (!queue.is_fenced) trap("is at wgmma with no wgmma.fence before it");
    if ((lanes->index | 127) >= launch.threads) trap("is at wgmma without a whole warpgroup");
    const IssueProduct& first = operands_of<IssueProduct>(*lanes);
    int first_row = lanes->index % 128 / 32 * 16;
    GroupProduct product = {
        first.n, SharedMatrix(first.a), SharedMatrix(first.b), first_row, queue.groups, {}};
    for (int lane = 0; lane < 32; lane++) {
      const IssueProduct& own = operands_of<IssueProduct>(lanes[lane]);
      if (own.a != first.a || own.b != first.b) trap("is at wgmma, whose lanes name other tiles");
      product.sums[lane] = own.sums;
    }
    product.mark_operands();
    queue.pending.push_back(product);
  }
};

struct AwaitProducts {
  static constexpr const char* NAME = "wgmma.wait_group";
  int pending;

  static void execute(Thread* lanes) {
    ProductQueue& queue = products_of(*lanes);
    int due = queue.groups - operands_of<AwaitProducts>(*lanes).pending;
    auto product = queue.pending.begin();
    for (; product != queue.pending.end() && product->group < due; ++product) product->carry_out();
    queue.pending.erase(queue.pending.begin(), product);
  }
};

struct CommitProducts {
  static constexpr const char* NAME = "wgmma.commit_group";
  static void execute(Thread* lanes) { products_of(*lanes).groups++; }
};

void wgmma_fence() { products_of(*current).is_fenced = true; }
void wgmma_m64k16(int n, float* sums, u64 a, u64 b) { issue(IssueProduct{n, sums, a, b}); }
void wgmma_commit_group() { issue(CommitProducts{}); }
void wgmma_wait_group(int pending) { issue(AwaitProducts{pending}); }

} // namespace sim

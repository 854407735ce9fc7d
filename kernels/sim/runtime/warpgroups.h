// wgmma, from the PTX ISA. Each warp does its 16 rows of a product as late as it may: at the wait.
#pragma once

#include <optional>

#include "sim/runtime/instructions.h"

namespace sim {

// A matrix in shared memory, as its 64-bit descriptor gives it. It is K-major (k is contiguous)
// unless the instruction says that it is transposed.
class SharedMatrix {
public:
  explicit SharedMatrix(u64 descriptor, bool is_transposed = false)
      : start_((descriptor & 0x3fff) << 4), leading_((descriptor >> 16 & 0x3fff) << 4),
        stride_((descriptor >> 32 & 0x3fff) << 4), row_bytes_(256 >> (descriptor >> 62)),
        is_transposed_(is_transposed) {
    if (row_bytes_ > 128 || (is_transposed && row_bytes_ != 128) || descriptor >> 49 & 7)
      trap("gives wgmma a descriptor whose swizzle or base offset the simulator does not model");
    if (start_ % (is_transposed ? 1024 : 32))
      trap("gives wgmma a tile at byte %llu of shared memory, which is misaligned", start_);
  }

  // 32 bytes of a row. The whole warpgroup counts as their reader.
  void read_row(int row, float* to = nullptr, int step = 0, Format format = Format::f16) const {
    int count = is_bytes(format) ? 16 : 8;
    // In a transposed matrix a chunk holds one k of eight rows, so two of those fall to each row.
    for (int chunk = 0; chunk < 2; chunk++) {
      int k = row % 8 * 2 + chunk;
      u64 offset =
          start_ + (is_transposed_
                        ? row / 64 * leading_ + k / 8 * stride_ + k % 8 * 128 + row % 64 / 8 * 16
                        : row / 8 * stride_ + row % 8 * row_bytes_ + chunk * 16);
      offset = swizzled(offset, row_bytes_);
      if (offset + 16 > shared_bytes)
        trap_bounds(reinterpret_cast<u64>(shared) + offset, 16, Access::read);
      mark_shared(offset, 16, Access::read, SEVERAL);
      if (clocks_run) note_use(offset, to != nullptr);
      for (int i = 0; to && i < count; i++)
        to[is_transposed_ ? k * step + i - row % 8 : (chunk * count + i) * step] =
            element(shared + offset, i, format);
    }
  }

private:
  u64 start_;
  u64 leading_;
  u64 stride_;
  int row_bytes_;
  bool is_transposed_;
};

struct GroupProduct {
  Format format; // of A
  int n;
  std::optional<SharedMatrix> a;
  SharedMatrix b;
  int first_row;
  int group;
  bool accumulate;
  void* sums[32];                       // of each lane
  const isa::Words<4>* a_registers[32]; // likewise, where A is not in shared memory

  void mark_operands() const {
    for (int i = 0; a && i < 16; i++)
      a->read_row(first_row + i);
    for (int j = 0; j < n; j++)
      b.read_row(j);
  }

  void carry_out() const {
    constexpr int WIDEST = 256;
    int depth = is_bytes(format) ? 32 : 16;
    float left[32], right[32][WIDEST];
    for (int j = 0; j < n; j++)
      b.read_row(j, &right[0][j], WIDEST, format_of_b(format));
    for (int i = 0; i < 16; i++) {
      if (a) a->read_row(first_row + i, left, 1, format);
      // In registers, a warp's rows of A lie as they do for mma.m16n8k16.
      for (int k = 0; !a && k < 16; k++)
        left[k] = element(a_registers[MmaSync::a(i, k).lane], MmaSync::a(i, k).item, format);
      float row[WIDEST] = {};
      for (int k = 0; k < depth; k++)
        for (int j = 0; j < n; j++)
          row[j] += left[k] * right[k][j];
      for (int j = 0; j < n; j++) {
        void* of_lane = sums[4 * (i % 8) + j % 8 / 2];
        int item = 4 * (j / 8) + 2 * (i / 8) + j % 2;
        if (is_bytes(format)) add_to(static_cast<u32*>(of_lane)[item], row[j]);
        else if (accumulate) add_to(static_cast<float*>(of_lane)[item], row[j]);
        else static_cast<float*>(of_lane)[item] = row[j];
      }
    }
  }
};

struct ProductQueue {
  std::vector<GroupProduct> pending;
  int groups;
  bool is_fenced;
};

static ProductQueue product_queues[MAX_THREADS / 32];

static ProductQueue& products_of(const Thread& thread) {
  return product_queues[warp_number(thread)];
}

static void forget_products() {
  for (int first = 0; first < launch.cluster * launch.threads; first += 32)
    product_queues[first / 32] = {};
}

struct IssueProduct {
  static constexpr const char* NAME = "wgmma";
  Format format; // of A
  int n;
  void* sums;
  u64 a, b;
  const isa::Words<4>* a_registers = nullptr;
  bool accumulate = true;
  bool is_b_transposed = false;

  static void execute(Thread* lanes) {
    ProductQueue& queue = products_of(*lanes);
    if (!queue.is_fenced) trap("is at wgmma with no wgmma.fence before it");
    if ((lanes->index | 127) >= launch.threads) trap("is at wgmma without a whole warpgroup");
    const IssueProduct& first = operands_of<IssueProduct>(*lanes);
    int first_row = lanes->index % 128 / 32 * 16;
    SharedMatrix b(first.b, first.is_b_transposed);
    GroupProduct product = {first.format, first.n,          {}, b, first_row,
                            queue.groups, first.accumulate, {}, {}};
    if (!first.a_registers) product.a.emplace(first.a);
    for (int lane = 0; lane < 32; lane++) {
      const IssueProduct& own = operands_of<IssueProduct>(lanes[lane]);
      if (own.a != first.a || own.b != first.b) trap("is at wgmma, whose lanes name other tiles");
      product.sums[lane] = own.sums;
      product.a_registers[lane] = own.a_registers;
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
    for (; product != queue.pending.end() && product->group < due; ++product)
      product->carry_out();
    queue.pending.erase(queue.pending.begin(), product);
  }
};

struct CommitProducts {
  static constexpr const char* NAME = "wgmma.commit_group";
  static void execute(Thread* lanes) { products_of(*lanes).groups++; }
};

void wgmma_fence() { products_of(*current).is_fenced = true; }
void wgmma_m64k16(bool is_bf16, int n, float* sums, u64 a, u64 b) {
  issue(IssueProduct{half_format(is_bf16), n, sums, a, b});
}
void wgmma_m64k32(bool is_a_signed, int n, u32* sums, u64 a, u64 b) {
  issue(IssueProduct{byte_format(is_a_signed), n, sums, a, b});
}
void wgmma_overwrite(bool is_bf16, int n, float* sums, u64 a, u64 b) {
  issue(IssueProduct{half_format(is_bf16), n, sums, a, b, nullptr, false});
}
void wgmma_from_registers(bool is_bf16, int n, float* sums, const isa::Words<4>* a, u64 b) {
  issue(IssueProduct{half_format(is_bf16), n, sums, 0, b, a});
}
void wgmma_transposed_b(bool is_bf16, int n, float* sums, const isa::Words<4>* a, u64 b) {
  issue(IssueProduct{half_format(is_bf16), n, sums, 0, b, a, true, true});
}
void wgmma_commit_group() { issue(CommitProducts{}); }
void wgmma_wait_group(int pending) { issue(AwaitProducts{pending}); }

} // namespace sim

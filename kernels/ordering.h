// What sorting and suppression share on every target. This is both C and C++.
#ifndef KERNELS_ORDERING_H
#define KERNELS_ORDERING_H

// Unsigned integers in the order of floats. The two zeros are equal, and NaN is above all.
DEVICE u32 key_of_f32(float x) {
  u32 bits = x == 0 ? 0 : f32_bits(x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE u64 key_of_f64(double x) {
  u64 bits = x == 0 ? 0 : f64_bits(x);
  return x != x ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}

typedef struct {
  float top, left, bottom, right;
} Box;

DEVICE float lesser(float a, float b) { return a < b ? a : b; }
DEVICE float greater(float a, float b) { return a > b ? a : b; }

// From any two opposite corners.
DEVICE Box box_between(float y0, float x0, float y1, float x1) {
  Box box = {lesser(y0, y1), lesser(x0, x1), greater(y0, y1), greater(x0, x1)};
  return box;
}

DEVICE float area_of(Box box) { return (box.bottom - box.top) * (box.right - box.left); }

// Intersection over union. For two empty boxes it is NaN, which exceeds no threshold.
DEVICE float overlap_of(Box a, Box b) {
  float height = greater(lesser(a.bottom, b.bottom) - greater(a.top, b.top), 0);
  float width = greater(lesser(a.right, b.right) - greater(a.left, b.left), 0);
  return height * width / (area_of(a) + area_of(b) - height * width);
}

#endif

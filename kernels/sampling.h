// Where RoiAlign samples an image, along one axis. This is both C and C++.
#ifndef KERNELS_SAMPLING_H
#define KERNELS_SAMPLING_H

// A bin is cut into `count` equal parts, with a sample in the middle of each.
typedef struct {
  float start, length, count;
  float first; // The samples from this one on are read, with two taps each.
  ix taps;
} Bin;

typedef struct {
  ix index;
  float weight;
} Tap;

// Bin `number` of the `bins` in a box's extent. A `ratio` of zero gives about a sample an element.
DEVICE Bin bin_of(float start, float extent, ix number, ix bins, ix ratio, ix size) {
  float length = extent / bins;
  Bin bin = {start + number * length, length, (float)ratio, 0, 2 * ratio};
  if (ratio || !(length > 0)) return bin;
  // Samples outside the image are all zero, so a few of them do for a bin of any length.
  bin.count = ceilf(length);
  float outside = floorf((-1 - bin.start) * bin.count / length) - 2;
  bin.first = fmaxf(fminf(outside, bin.count - 1), 0);
  bin.taps = 2 * (ix)fminf(bin.count - bin.first, 2.0f * size + 8);
  return bin;
}

// A sample within one element of the image takes its edge; one further out has no weight.
DEVICE Tap tap_of(Bin bin, ix number, ix size) {
  float place = bin.start + (bin.first + number / 2 + 0.5f) * bin.length / bin.count;
  float inside = place > 0 ? (place < size - 1 ? place : size - 1) : 0;
  float share = inside - (ix)inside, weight = number % 2 ? share : 1 - share;
  ix index = (ix)inside + number % 2;
  Tap tap = {index < size ? index : size - 1, place >= -1 && place <= size ? weight : 0};
  return tap;
}

#endif

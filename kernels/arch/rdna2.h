// AMD RDNA 2: waves of 32, and no matrix cores.
#pragma once

constexpr int WARP_SIZE = 32;

#include "arch/amd.h"

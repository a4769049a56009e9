/* Runs one block of a kernel, a fiber for each thread. */
#pragma once

#include "emulator/intrinsics.h"

namespace emulator
{

void run_block(const kernel_launch &launch, uint3 index);

} // namespace emulator

// The kernels of fused layers, for the one instruction set that the compiler's flags name.
#include "cpu/layers/heads.h"
#include "cpu/layers/linear.h"

namespace fastattn::cpu::FASTATTN_UNIT {

const LayerKernels kLayerKernels{linear, move_heads};

}  // namespace fastattn::cpu::FASTATTN_UNIT

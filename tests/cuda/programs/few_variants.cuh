// Put in front of a kernel's source, this narrows its dispatch to a few variants, to compile
// quickly.
#include "cuda/launch/launch.cuh"

namespace fastattn::gpu {

using SampledType = std::conditional_t<SAMPLED_ARCHITECTURE == 90, BFloat16, Half>;

template <class Run>
void with_plain_variants(const Problem&, Run run) {
  run(Variant<SampledType, 64, false>{});
  run(Variant<SampledType, 128, false>{});
}

template <bool kGeneral, class Run>
void with_one_variant(const Problem&, Run run) {
  run(Variant<SampledType, 128, kGeneral>{});
}

}  // namespace fastattn::gpu

#define with_variant with_plain_variants
#define with_type_and_dim with_one_variant

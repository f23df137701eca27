// Validates offsets, counts and indices. Their values can be checked only on the CPU.
#pragma once

#include "core/validate.h"

namespace blockscale {

/// Along the last axis of `view`, which has `rank` axes.
Indices to_indices(Argument argument, const View& view, int rank, Device device);

/// `shape` is that of the tensor that the groups divide. Bounds along K are multiples of `granule`. With `lengths`,
/// offsets only say where the groups start.
Groups to_groups(Argument argument, Arrangement arrangement, const View& bounds, const Dims& shape, Device device,
                 int granule = 1, const View* lengths = nullptr);

/// Those that `q` carries, if any.
Groups groups_of(Argument argument, const QuantizedTensor& q);

/// Makes `q`, which has these groups and `scales`, find each group's scales where `scale_offsets` says.
void place_scales(Argument argument, const View& scale_offsets, const Groups& groups, const View& scales,
                  QuantizedMatrix& q);

/// The offsets of a call that has the operand `q`. Their values cannot be compared, so they must be the same memory.
const std::optional<View>& agreed_offsets(Argument argument, const std::optional<View>& given,
                                          const QuantizedTensor& q);

/// What a multiplier of a tensor of `shape` broadcasts against.
Dims with_group_axis(const Dims& shape, const Groups& groups);

}  // namespace blockscale

// destination = bfloat16(source), for 137 tensors per launch. A block owns a chunk of 4,096 values
// of one tensor, and a thread four packs of four.
#include "cast_weights/cast_weights.h"
#include "common/tensor_table.cuh"

namespace wsc {
namespace {

constexpr int kThreads = 256, kPacks = 4, kWidth = kPackSize<float>;
constexpr int kChunkSize = kThreads * kPacks * kWidth;

__global__ void __launch_bounds__(kThreads)
    cast_weights_kernel(const TensorTable<CastEntry> table) {
  const int index = table.find_entry(blockIdx.x);
  const CastEntry entry = table.entries[index];
  const int start = (blockIdx.x - table.first_chunks[index]) * kChunkSize + threadIdx.x * kWidth;
  Pack<float> values[kPacks];
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    values[pack] = load_bounded(entry.source, start + pack * kThreads * kWidth, entry.size);
  }
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    Pack<gpu::BFloat16, kWidth> rounded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) rounded.at[i] = gpu::BFloat16(values[pack].at[i]);
    store_bounded(static_cast<gpu::BFloat16*>(entry.destination), start + pack * kThreads * kWidth,
                  entry.size, rounded);
  }
}

}  // namespace

void cast_weights(const std::vector<CastEntry>& entries, Context& context) {
  for (const auto& table : make_tables(entries, kChunkSize)) {
    gpu::launch(cast_weights_kernel, table.chunk_count, kThreads, 0, context.stream(), table);
  }
}

}  // namespace wsc

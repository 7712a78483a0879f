// Summarises a mask or bias cell by cell, and counts the tiles that a forward pass then computes.
#include "cuda/launch/launch.cuh"
#include "cuda/scores/skipping.cuh"

namespace fastattn::gpu {
namespace {

constexpr int kScanWarps = 4;

// A table's entries as bits, repeated to fill a word.
struct Encoding {
  int bytes;
  uint32_t hiding, neutral;

  FASTATTN_DEVICE uint32_t classify(uint32_t word) const {
    return (word != hiding ? kShowsSome : 0) | (word != neutral ? kChangesSome : 0);
  }

  FASTATTN_DEVICE uint32_t load_repeated(const char* entry) const {
    if (bytes == 4) return load_global(reinterpret_cast<const uint32_t*>(entry));
    if (bytes == 2) return load_global(reinterpret_cast<const uint16_t*>(entry)) * 0x00010001u;
    return load_global(reinterpret_cast<const uint8_t*>(entry)) * 0x01010101u;
  }
};

FASTATTN_DEVICE Encoding encoding_of(DType dtype) {
  if (dtype == DType::kBool) return {1, 0, 0x01010101u};
  if (dtype == DType::kFloat32) return {4, 0xFF800000u, 0};
  return {2, dtype == DType::kFloat16 ? 0xFC00FC00u : 0xFF80FF80u, 0};
}

// A warp combines the bits of `count` items, and stops once both are set.
template <class Classify>
FASTATTN_DEVICE uint8_t summarise(int count, Classify classify) {
  constexpr int kBatch = 8;
  uint8_t cell = 0;
  for (int first = 0; first < count && cell != (kShowsSome | kChangesSome);
       first += kBatch * kWarpSize) {
    uint32_t bits = 0;
    FASTATTN_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      bits |= classify(lesser(first + n * kWarpSize + lane_index(), count - 1));
    }
    if (ballot(bits & kShowsSome)) cell |= kShowsSome;
    if (ballot(bits & kChangesSome)) cell |= kChangesSome;
  }
  return cell;
}

// A warp takes one cell.
FASTATTN_KERNEL(kScanWarps* kWarpSize, 1) scan_kernel(FASTATTN_ARGUMENTS Scan a) {
  const View &table = a.table, &cells = a.cells;
  int b = block_index();
  const int across =
      take(b, ceil_div(int(cells.size[3]), int(kScanWarps))) * kScanWarps + warp_index();
  const int down = take(b, cells.size[2]), h = take(b, cells.size[1]);
  if (across >= cells.size[3]) return;

  const Encoding encoding = encoding_of(table.dtype);
  const int i = down * kCellSide, j = across * kCellSide;
  const int rows = lesser<int>(table.size[2] - i, int(kCellSide));
  const int columns = lesser<int>(table.size[3] - j, int(kCellSide));
  const char* corner = static_cast<char*>(table.data) + table.offset(b, h, i, j) * encoding.bytes;
  const int64_t row_bytes = table.stride[2] * encoding.bytes;
  const bool in_chunks = table.stride[3] == 1 && columns == kCellSide &&
                         (reinterpret_cast<uintptr_t>(corner) | row_bytes) % sizeof(Chunk) == 0;
  uint8_t cell;
  if (in_chunks) {
    const int shift = lowest_bit(kCellSide * encoding.bytes / sizeof(Chunk));
    cell = summarise(rows << shift, [&](int item) {
      const auto* row = reinterpret_cast<const Chunk*>(corner + (item >> shift) * row_bytes);
      const Chunk chunk = load_global(row + (item & ((1 << shift) - 1)));
      return encoding.classify(chunk.pairs[0]) | encoding.classify(chunk.pairs[1]) |
             encoding.classify(chunk.pairs[2]) | encoding.classify(chunk.pairs[3]);
    });
  } else {
    cell = summarise(rows * kCellSide, [&](int item) {
      const int64_t column = lesser(item % kCellSide, columns - 1) * table.stride[3];
      const char* entry = corner + item / kCellSide * row_bytes + column * encoding.bytes;
      return encoding.classify(encoding.load_repeated(entry));
    });
  }
  if (lane_index() == 0) store_global(cells.at<uint8_t>(b, h, down, across), cell);
}

// A warp takes the walk that a block of the forward pass would.
FASTATTN_KERNEL(kWarpSize, 1) count_kernel(FASTATTN_ARGUMENTS TileCount a) {
  const Problem& p = a.problem;
  int b = block_index();
  const int first_query = take(b, ceil_div(p.max_q, a.rows)) * a.rows, h = take(b, p.heads);
  const Sequence s = sequence(p, b);
  const TileWalk<true, false> walk(a.cells, s, b, h, first_query, a.rows, a.columns);
  int computed = 0;
  for (int key = walk.from(walk.begin); key < walk.end; key = walk.from(key + walk.step))
    ++computed;
  if (lane_index() != 0) return;
  int* counts = a.counts + int64_t(2) * block_index();
  store_global(counts, computed);
  store_global(counts + 1, first_query < s.q_extent ? ceil_div(s.k_extent, a.columns) : 0);
}

}  // namespace

Device describe_device(int index) { return inspect_device<scan_kernel>(index); }

void launch(const Queue& queue, const Scan& arguments) {
  const int64_t* size = arguments.cells.size;
  const int blocks =
      block_count({size[0], size[1], size[2], ceil_div<int64_t>(size[3], kScanWarps)});
  launch_kernel<scan_kernel>(queue, blocks, kScanWarps * kWarpSize, 0, arguments);
}

void launch(const Queue& queue, const TileCount& arguments) {
  const Problem& p = arguments.problem;
  const int blocks = block_count({p.batch, p.heads, ceil_div(p.max_q, arguments.rows)});
  launch_kernel<count_kernel>(queue, blocks, kWarpSize, 0, arguments);
}

}  // namespace fastattn::gpu

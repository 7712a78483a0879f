// Summarises the mask and the bias cell by cell, and counts the tiles that a forward pass computes.
#include "cuda/launch/dispatch.cuh"
#include "cuda/scores/tile_walk.cuh"

namespace fastattn::gpu {
namespace {

constexpr int kScanWarps = 4;

// The cell of a table that a warp scans. Past the table's edges, and along an axis that broadcasts,
// it repeats the last entry.
struct Cell {
  int b, h, down, across;
  int rows, columns;  // that the table has here
  const char* corner;
  int64_t row_bytes, column_bytes;
  bool in_chunks;  // whether its rows are whole and can be read 16 bytes at a time

  FASTATTN_DEVICE Cell(const View& table, const View& cells, int entry_bytes) {
    b = block_index();
    across = take(b, ceil_div(int(cells.size[3]), int(kScanWarps))) * kScanWarps + warp_index();
    down = take(b, cells.size[2]);
    h = take(b, cells.size[1]);
    const int i = down * kCellSide, j = across * kCellSide;
    rows = lesser<int>(table.size[2] - i, int(kCellSide));
    columns = lesser<int>(table.size[3] - j, int(kCellSide));
    corner = static_cast<char*>(table.data) + table.offset(b, h, i, j) * entry_bytes;
    row_bytes = table.stride[2] * entry_bytes;
    column_bytes = table.stride[3] * entry_bytes;
    in_chunks = table.stride[3] == 1 && columns == kCellSide &&
                (reinterpret_cast<uintptr_t>(corner) | row_bytes) % sizeof(Chunk) == 0;
  }

  template <class T>
  FASTATTN_DEVICE T load(int row, int column) const {
    return load_global(reinterpret_cast<const T*>(corner + lesser(row, rows - 1) * row_bytes +
                                                  lesser(column, columns - 1) * column_bytes));
  }

  template <class T>
  FASTATTN_DEVICE void store(const View& map, T value) const {
    if (lane_index() == 0) store_global(map.at<T>(b, h, down, across), value);
  }
};

// A bit for each byte that is not zero.
FASTATTN_DEVICE uint32_t bits_of_bytes(const Chunk& chunk) {
  uint32_t bits = 0;
  FASTATTN_UNROLL
  for (int n = 0; n < 4; ++n) {
    const uint32_t bytes = chunk.pairs[n];
    const uint32_t ones = (((bytes & 0x7F7F7F7Fu) + 0x7F7F7F7Fu) | bytes) >> 7 & 0x01010101u;
    bits |= ones * 0x01020408u >> 24 << 4 * n;  // the product gathers the four in its top byte
  }
  return bits;
}

// Lane l gets the bits of 32 columns of row first_row + l.
FASTATTN_DEVICE uint32_t pack_mask(const Cell& cell, int first_row, int first_column) {
  if (cell.in_chunks) {
    const int row = first_row + lane_index();
    return bits_of_bytes(cell.load<Chunk>(row, first_column)) |
           bits_of_bytes(cell.load<Chunk>(row, first_column + 16)) << 16;
  }
  uint32_t word = 0;
  FASTATTN_UNROLL
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const uint32_t bits = ballot(cell.load<uint8_t>(first_row + lane, first_column + lane_index()));
    if (lane == lane_index()) word = bits;
  }
  return word;
}

FASTATTN_KERNEL(kScanWarps* kWarpSize, 1) scan_mask_kernel(FASTATTN_ARGUMENTS Scan a) {
  const BlockMask& result = a.buffers.block_mask;
  const Cell cell(a.problem.mask, result.mask_cells, 1);
  if (cell.columns <= 0) return;
  uint32_t* words = result.mask_bits +
                    result.mask_cells.offset(cell.b, cell.h, cell.down, cell.across) * kCellWords;
  bool shows = false, hides = false;
  FASTATTN_NO_UNROLL
  for (int row = 0; row < kCellSide; row += kWarpSize) {
    FASTATTN_UNROLL
    for (int column = 0; column < kCellSide; column += 32) {
      const uint32_t word = pack_mask(cell, row, column);
      store_global(words + mask_word(row + lane_index(), column), word);
      shows |= word != 0;
      hides |= word != ~0u;
    }
  }
  const uint8_t state = (ballot(shows) ? kShowsSome : 0) | (ballot(hides) ? kChangesSome : 0);
  cell.store(result.mask_cells, state);
}

// Rewrites the caller's block mask in the kernels' layout, in place of a scan. A thread takes one
// cell and one word of bits.
FASTATTN_KERNEL(kCellWords, 1) convert_block_mask_kernel(FASTATTN_ARGUMENTS Scan a) {
  const Problem& p = a.problem;
  const BlockMask& result = a.buffers.block_mask;
  const int64_t empty_slot = p.mask_bits.size[1];

  if (const int slot = block_index(); slot <= empty_slot) {
    const int i = thread_index() / 2, half = thread_index() % 2;
    store_global(result.mask_bits + int64_t(slot) * kCellWords + mask_word(i, 32 * half),
                 slot < empty_slot ? load_global(p.mask_bits.at<uint32_t>(0, slot, i, half)) : 0u);
  }

  const int64_t index = int64_t(block_index()) * kCellWords + thread_index();
  if (index >= entries(result.mask_cells)) return;
  int64_t offset = 0;
  uint32_t rest = index;
  FASTATTN_UNROLL
  for (int axis = 3; axis >= 0; --axis) {
    const uint32_t size = result.mask_cells.size[axis];
    offset += rest % size * p.mask_cells.stride[axis];
    rest /= size;
  }
  const int32_t cell = load_global(static_cast<const int32_t*>(p.mask_cells.data) + offset);
  const bool is_full = cell == kFullCell, is_partial = 0 <= cell && cell < empty_slot;
  const uint8_t state = (is_full || is_partial ? kShowsSome : 0) | (is_full ? 0 : kChangesSome);
  store_global(static_cast<uint8_t*>(result.mask_cells.data) + index, state);
  store_global(result.mask_slots + index, uint32_t(is_partial ? cell : empty_slot));
}

// What one lane has seen of a cell of the bias.
struct BiasSummary {
  float peak = -kInfinity;  // the largest entry, with NaN as infinity
  bool changes = false;

  FASTATTN_DEVICE void add(float x) {
    peak = fmaxf(peak, x == x ? x : kInfinity);
    changes |= x != 0;
  }

  // The warp calls read(item) for `count` items, or until no further one could make a difference.
  template <class Read>
  FASTATTN_DEVICE void read_items(int count, Read read) {
    constexpr int kBatch = 8;
    for (int first = 0; first < count; first += kBatch * kWarpSize) {
      FASTATTN_UNROLL
      for (int n = 0; n < kBatch; ++n) read(first + n * kWarpSize + lane_index());
      if (ballot(changes) && ballot(peak > kMaskingBias)) return;
    }
  }
};

template <class Entry, class Widen>
FASTATTN_DEVICE void scan_bias(const Scan& a, Widen widen_entry) {
  constexpr int kPerChunk = sizeof(Chunk) / sizeof(Entry), kRowChunks = kCellSide / kPerChunk;
  struct alignas(Chunk) Entries {
    Entry x[kPerChunk];
  };
  const Cell cell(a.problem.bias, a.buffers.scanned_bias_cells, sizeof(Entry));
  if (cell.columns <= 0) return;
  BiasSummary summary;
  if (cell.in_chunks) {
    summary.read_items(cell.rows * kRowChunks, [&](int item) {
      const Entries entries = cell.load<Entries>(item / kRowChunks, item % kRowChunks * kPerChunk);
      FASTATTN_UNROLL
      for (int n = 0; n < kPerChunk; ++n) summary.add(widen_entry(entries.x[n]));
    });
  } else {
    summary.read_items(cell.rows * kCellSide, [&](int item) {
      summary.add(widen_entry(cell.load<Entry>(item / kCellSide, item % kCellSide)));
    });
  }
  const float peak = warp_max(summary.peak);
  const uint8_t state =
      (peak > -kInfinity ? kShowsSome : 0) | (ballot(summary.changes) ? kChangesSome : 0);
  cell.store(a.buffers.scanned_bias_cells, state);
  cell.store(a.buffers.bias_peaks, peak);
}

FASTATTN_KERNEL(kScanWarps* kWarpSize, 1) scan_bias_kernel(FASTATTN_ARGUMENTS Scan a) {
  const DType dtype = a.problem.bias.dtype;
  if (dtype == DType::kFloat32) return scan_bias<float>(a, [](float x) { return x; });
  scan_bias<Element>(a, [&](Element bits) { return widen_as(dtype, bits); });
}

template <auto kernel>
void launch_scan(const Queue& queue, const Scan& arguments, const View& cells) {
  if (!cells) return;
  const int64_t* size = cells.size;
  const int blocks =
      block_count({size[0], size[1], size[2], ceil_div<int64_t>(size[3], kScanWarps)});
  launch_kernel<kernel>(queue, blocks, kScanWarps * kWarpSize, 0, arguments);
}

// Counts tiles: a warp takes the walk that a block of the forward pass would.
FASTATTN_KERNEL(kWarpSize, 1) count_kernel(FASTATTN_ARGUMENTS TileCount a) {
  const Problem& p = a.problem;
  int b = block_index();
  const int first_query = take(b, ceil_div(p.max_q, a.rows)) * a.rows, h = take(b, p.heads);
  const Sequence s = sequence(p, b);
  const Shape shape{.rows = a.rows, .columns = a.columns, .warps = 1};
  TileWalk<false> walk(a.block_mask, s, b, h, first_query, shape);
  int computed = 0;
  while (walk.next().exists()) ++computed;
  if (lane_index() != 0) return;
  int* counts = a.counts + int64_t(2) * block_index();
  store_global(counts, computed);
  store_global(counts + 1, first_query < s.q_extent ? ceil_div(s.k_extent, a.columns) : 0);
}

}  // namespace

Device describe_device(int index) { return inspect_device<count_kernel>(index); }

void launch(const Queue& queue, const Scan& arguments) {
  const ScanBuffers& buffers = arguments.buffers;
  const View& cells = buffers.block_mask.mask_cells;
  if (arguments.problem.mask_cells) {
    const int64_t slots = arguments.problem.mask_bits.size[1] + 1;
    const int blocks = block_count({greater(slots, ceil_div<int64_t>(entries(cells), kCellWords))});
    launch_kernel<convert_block_mask_kernel>(queue, blocks, kCellWords, 0, arguments);
  } else {
    launch_scan<scan_mask_kernel>(queue, arguments, cells);
  }
  launch_scan<scan_bias_kernel>(queue, arguments, buffers.scanned_bias_cells);
  if (buffers.key_bounds) launch(queue, UnderflowProof{arguments.problem, buffers});
}

void launch(const Queue& queue, const TileCount& arguments) {
  const Problem& p = arguments.problem;
  const int blocks = block_count({p.batch, p.heads, ceil_div(p.max_q, arguments.rows)});
  launch_kernel<count_kernel>(queue, blocks, kWarpSize, 0, arguments);
}

}  // namespace fastattn::gpu

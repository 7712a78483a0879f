// Runs layers one after another, with no Python between the kernels.
#pragma once

#include <memory>
#include <vector>

#include "cpu/layers/arguments.h"
#include "cpu/runtime/runtime.h"

namespace fastattn::cpu {

// The memory between a layer's kernels. The layers of a call share it, so it stays in the cache.
class Workspace {
 public:
  // Gives `rows` the memory of a slot.
  View take(size_t slot, View rows) {
    const int64_t bytes = rows.size[2] * rows.size[3] * bytes_of(rows.dtype);
    if (slot >= slots_.size()) slots_.resize(slot + 1);
    if (bytes > slots_[slot].bytes) {
      owned_.emplace_back().reset(allocate(bytes, 1));
      slots_[slot] = {owned_.back().get(), bytes};
    }
    rows.data = slots_[slot].data;
    return rows;
  }

 private:
  struct Slot {
    void* data = nullptr;
    int64_t bytes = 0;
  };
  struct Release {
    void operator()(void* memory) const { release(memory); }
  };

  std::vector<Slot> slots_;
  std::vector<std::unique_ptr<void, Release>> owned_;
};

// Takes x and (a `Layer`, an `Attention` for each block but the last), and allocates the result.
class WholeLayer {
 public:
  py::object out;

  template <class F>
  WholeLayer(py::handle given, py::handle step, Workspace& workspace, F kernels_for)
      : workspace_(workspace) {
    const py::handle layer = members_of<2>(step)[0], attentions = members_of<2>(step)[1];
    const Py_ssize_t count = checked(PyTuple_Size(layer.ptr()));
    if (checked(PyTuple_Size(attentions.ptr())) != count - 1) {
      refuse("ArgumentValueError", "all of a layer's blocks but the last must attend");
    }
    const Operand input("the input", given);
    View x = input.rows(copy_);
    const auto read_outer = [&](py::handle projection, const View& mixed) {
      LinearCall outer = read_projection(projection, mixed);
      if (outer.out.size[3] != x.size[3]) input.refuse_shape("as wide as a block's result");
      outer.residual = x;
      return outer;
    };
    blocks_.resize(count - 1);
    for (Py_ssize_t i = 0; i + 1 < count; ++i) {
      Block& block = blocks_[i];
      PyObject* const* projections = members_of<2>(PyTuple_GET_ITEM(layer.ptr(), i));
      block.inner = read_projection(projections[0], x);
      const View mixed = read_attention(PyTuple_GET_ITEM(attentions.ptr(), i), block);
      block.kernels = kernels_for(block.attention);
      block.outer = read_outer(projections[1], mixed);
      x = block.outer.out = with_memory(block.outer.out);
    }
    PyObject* const* projections = members_of<2>(PyTuple_GET_ITEM(layer.ptr(), count - 1));
    up_ = read_projection(projections[0], x);
    down_ = read_outer(projections[1], up_.out);
    out = new_result(input, down_.out);
  }

  void run(const LayerKernels& kernels, int threads, bool has_dot_products) {
    const auto configure = [&](LinearCall& call) {
      call.threads = threads, call.has_dot_products = has_dot_products;
    };
    for (Block& block : blocks_) {
      configure(block.inner), configure(block.outer);
      block.heads.threads = block.attention.threads = threads;
      kernels.linear(block.inner);
      if (block.moves_heads) kernels.move_heads(block.heads);
      block.kernels->forward(block.attention);
      kernels.linear(block.outer);
    }
    configure(up_), configure(down_);
    feed_forward(kernels, up_, down_);
  }

 private:
  struct Block {  // one that attends
    LinearCall inner, outer;
    bool moves_heads = false;
    HeadsCall heads;
    AttentionCall attention;
    const Kernels* kernels = nullptr;
  };

  View with_memory(const View& rows) { return workspace_.take(slots_++, rows); }

  // The features of `rows` from `first` on, as heads in the shape of `like`.
  static View as_heads(const View& rows, int64_t first, const View& like, int64_t heads) {
    const int64_t length = like.size[2], dim = like.size[3], width = rows.size[3];
    return {narrowed(rows, 3, first, 0).data,
            rows.dtype,
            {like.size[0], heads, length, dim},
            {like.size[0] > 1 ? length * width : 0, heads > 1 ? dim : 0, length > 1 ? width : 0,
             dim > 1}};
  }

  // Gives the rows that attention writes.
  View read_attention(py::handle object, Block& block) {
    PyObject* const* members = members_of<5>(object);
    Problem& p = block.attention.problem = read_problem(members[0]);
    const View projected = block.inner.out = with_memory(block.inner.out);
    const int64_t q_width = int64_t(p.heads) * p.head_dim,
                  k_width = int64_t(p.kv_heads) * p.head_dim;
    const bool has_keys = projected.size[3] == q_width + 2 * k_width;
    block.moves_heads = members[2] != Py_None || members[3] != Py_None || members[4] != Py_None;
    if (p.q.size[0] * p.q.size[2] != projected.size[2] || p.q.dtype != projected.dtype ||
        p.value_dim != p.head_dim || p.page_table || p.k_scales ||
        !(has_keys ||
          (projected.size[3] == q_width && !block.moves_heads && members[1] != Py_None))) {
      refuse("ArgumentValueError", "a block's attention was planned for other heads or rows");
    }
    const View q = as_heads(projected, 0, p.q, p.heads);
    View k, v;
    if (has_keys) {
      k = as_heads(projected, q_width, p.q, p.kv_heads);
      v = as_heads(projected, q_width + k_width, p.q, p.kv_heads);
    }
    if (block.moves_heads) block.heads = read_heads_call({q, k, v}, members + 2);
    if (members[1] != Py_None) {
      PyObject* const* stored = members_of<3>(members[1]);
      const int64_t first = read_integer(stored[2]);
      const HeadsCall::Move* moves = block.heads.moves;
      k = read_stored(stored[0], first, p.k, moves[1].scales, p.k_scales);
      v = read_stored(stored[1], first, p.v, moves[2].scales, p.v_scales);
    } else if (members[4] != Py_None || p.k.size[2] != p.q.size[2]) {
      refuse("ArgumentValueError", "attention was planned for keys other than the projected ones");
    }
    p.q = q, p.k = k, p.v = v;
    const View mixed =
        with_memory({nullptr, q.dtype, {1, 1, projected.size[2], q_width}, {0, 0, q_width, 1}});
    block.attention.out = as_heads(mixed, 0, q, p.heads);
    return mixed;
  }

  // The rows of a cache that attention reads. If it has `scales`, theirs go to `scales_read`.
  static View read_stored(py::handle object, int64_t first, const View& like, const View& scales,
                          View& scales_read) {
    const View view = read_heads("a cache", object, nullptr, true);
    if (view.dtype != (scales ? DType::kInt8 : like.dtype) || view.size[0] < like.size[0] ||
        view.size[1] != like.size[1] || first < 0 || first > view.size[2] - like.size[2] ||
        view.size[3] != like.size[3] ||
        (scales && !std::equal(view.size, view.size + 3, scales.size))) {
      Operand("a cache", object, true)
          .refuse_shape("fit for the keys that attention was planned for");
    }
    const auto rows_read = [&](View all) {
      all.size[0] = like.size[0];
      if (all.size[0] == 1) all.stride[0] = 0;
      return narrowed(all, 2, first, like.size[2]);
    };
    if (scales) scales_read = rows_read(scales);
    return rows_read(view);
  }

  // In parts whose hidden features stay in the cache.
  void feed_forward(const LayerKernels& kernels, LinearCall& up, LinearCall& down) {
    const View x = up.x, result = down.out;
    const int64_t rows = x.size[2], parts = greater<int64_t>(rows / (256 * up.threads), 1);
    const int64_t step = ceil_div(rows, 64 * parts) * 64;
    up.out.size[2] = lesser(step, rows);
    const View hidden = with_memory(up.out);
    for (int64_t first = 0; first < rows; first += step) {
      const int64_t count = lesser(step, rows - first);
      up.x = down.residual = narrowed(x, 2, first, count);
      up.out = down.x = narrowed(hidden, 2, 0, count);
      down.out = narrowed(result, 2, first, count);
      kernels.linear(up);
      kernels.linear(down);
    }
  }

  Workspace& workspace_;
  size_t slots_ = 0;
  std::vector<Block> blocks_;
  LinearCall up_, down_;
  py::object copy_;
};

}  // namespace fastattn::cpu

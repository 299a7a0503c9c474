// A linear layer, with its bias, its activation and the residual sum. A tile is as many rows as
// the registers hold sums for. Threads share out the panels, so each weight is read by one.
#pragma once

#include "common/thread_pool.h"
#include "model/cpu/activations.h"
#include "model/cpu/int8_product.h"

namespace tokenrace::model {

// The start of a thread's share of the weights: no more than its second-level cache holds well.
inline Prefetch first_weights(const Matrix& matrix, int thread, int threads) {
  constexpr int64_t kBytes = 128 << 10;
  Prefetch weights;
  with_panels(matrix, [&](const auto& panels) {
    const Range own = share_of(panels.count, thread, threads);
    const auto first = reinterpret_cast<uintptr_t>(panels.slice(own.first, 0).parts.first);
    const int64_t bytes = (own.end - own.first) * panels.slices_each * panels.kPartBytes;
    weights = {first, first + std::min(bytes, kBytes / kPlanes), panels.plane_bytes, kPlanes};
  });
  return weights;
}

// Rows of floats, or those of them that `picks` lists.
struct Rows {
  float* first;
  int64_t stride;
  const int64_t* picks = nullptr;

  float* operator[](int64_t row) const { return first + (picks ? picks[row] : row) * stride; }
};

inline Rows rows_of(const Pass& pass, const View& view, const int64_t* picks = nullptr) {
  return {pass.at(view, 0), view.stride, picks};
}

// One matrix times some rows, and what becomes of the results.
struct LinearCall {
  const Matrix& matrix;
  int64_t rows;
  Rows in, out;
  int64_t activation = kIdentity;
  bool adds = false;
  float scale = 1, softcap = 0;
  const float* row_scales = nullptr;  // in place of `scale`
};

template <class Product>
class Linear {
  using Inputs = typename Product::Inputs;
  using Slice = typename Product::Slice;

 public:
  Linear(const LinearCall& call, void* scratch)
      : call_(call),
        panels_(call.matrix),
        rows_(call.rows),
        height_(divide_up(rows_, divide_up(rows_, Product::kMostRows))),
        inputs_(static_cast<Inputs*>(scratch)) {}

  // `next` is the matrix of the following linear step, or null.
  void run(ThreadPool& pool, const Matrix* next) const {
    const int64_t tiles = divide_up(rows_, height_), at_once = tiles_at_once(tiles);
    pool.run(tiles, [&](int64_t tile, int) {
      for (int64_t row = tile * height_; row < std::min(rows_, (tile + 1) * height_); ++row) {
        lay_out(row);
      }
    });
    const auto multiply_panel = [this, tiles, at_once](int64_t round, int64_t panel, int) {
      const int64_t first = round * at_once, count = std::min(at_once, tiles - first);
      for (int64_t i = 0; i < count; ++i) {
        multiply((first + i) * height_, panel, lookahead(i, count));
      }
    };
    const auto upcoming = [next](int thread, int threads) {
      return next ? first_weights(*next, thread, threads) : Prefetch{};
    };
    pool.run(divide_up(tiles, at_once), panels_.count, multiply_panel, upcoming);
  }

 private:
  static constexpr int64_t kCachedInputBytes = kLanes == 16 ? 512 << 10 : 256 << 10;
  static constexpr int64_t kLeadBytes = 512;

  // A tile's inputs lie slice by slice, in the order in which the product reads them.
  void lay_out(int64_t row) const {
    const int64_t top = row - row % height_, height = std::min(height_, rows_ - top);
    Inputs* to = inputs_ + top * panels_.slices_each + (row - top);
    const float* from = call_.in[row];
    for (int64_t k = 0; k < call_.matrix.inputs; k += Slice::kInputs, to += height) {
      to->set(from + k, call_.matrix.inputs - k);
    }
  }

  // As many as stay in the second-level cache, but enough to be worth fetching the weights for.
  int64_t tiles_at_once(int64_t tiles) const {
    const int64_t fit = kCachedInputBytes / (height_ * panels_.slices_each * sizeof(Inputs));
    return divide_up(tiles, divide_up(tiles, std::max<int64_t>(fit, 4)));
  }

  // One tile fetches just ahead of itself. Several fetch a part of the next panel each, so that
  // memory is busy all the time.
  Lookahead lookahead(int64_t tile, int64_t tiles) const {
    if (tiles == 1) return {kLeadBytes, 0};
    constexpr int64_t kPart = Panels<Slice>::kPartBytes;
    const int64_t panel = panels_.slices_each * kPart;
    return {panel + panel * tile / tiles, kPart - divide_up(kPart, tiles)};
  }

  void multiply(int64_t top, int64_t panel, Lookahead ahead) const {
    const int64_t height = std::min(height_, rows_ - top);
    const Line<float>& biases = panels_.biases(panel);
    const int64_t column = panel * panels_.outputs_each;
    Lookahead{0, 0}.fetch(biases);
    for (int64_t i = 0; i < height; ++i) {  // another core often holds these lines
      const auto out = reinterpret_cast<uintptr_t>(call_.out[top + i] + column);
      for (size_t at = 0; at < panels_.outputs_each * sizeof(float); at += kLineBytes) {
        prefetch_near(out + at);
      }
    }
    Floats sums[Product::kMostRows][2];
    with_constant<Product::kMostRows>(height, [&](auto rows) {
      Product::template multiply<rows()>(panels_.slice(panel, 0), panels_.slices_each,
                                         inputs_ + top * panels_.slices_each, ahead, sums);
    });
    for (int64_t i = 0; i < height; ++i) {
      const Floats low = sums[i][0] + biases.vector(0), high = sums[i][1] + biases.vector(1);
      if (call_.matrix.is_gated) {
        write(top + i, column, gated(call_.activation, low, high));
      } else {
        write(top + i, column, activated(call_.activation, low));
        write(top + i, column + kLanes, activated(call_.activation, high));
      }
    }
  }

  TOKENRACE_INLINE void write(int64_t row, int64_t column, Floats x) const {
    x *= call_.row_scales ? call_.row_scales[row] : call_.scale;
    if (call_.softcap != 0) x = capped(x, call_.softcap);
    write_some(call_.out[row] + column, x, call_.matrix.outputs - column, call_.adds);
  }

  const LinearCall call_;
  const Panels<Slice> panels_;
  const int64_t rows_, height_;
  Inputs* const inputs_;
};

// Enough for either product.
inline int64_t linear_scratch_bytes(int64_t rows, int64_t inputs) {
  return rows * (inputs + Int8Slice::kInputs) * sizeof(float);
}

inline void linear(const LinearCall& call, const Pass& pass, void* scratch, ThreadPool& pool,
                   const Matrix* next) {
  if (call.matrix.format != kInt8) {
    with_element(call.matrix.format,
                 [&](auto x) { Linear<FloatProduct<decltype(x)>>(call, scratch).run(pool, next); });
  } else if (pass.may_use_vnni && has_vnni()) {
    Linear<Int8Product<VnniDot>>(call, scratch).run(pool, next);
  } else {
    Linear<Int8Product<PlainDot>>(call, scratch).run(pool, next);
  }
}

}  // namespace tokenrace::model

// A linear layer, with its bias, its activation and the residual sum. A tile is as many rows as
// the registers hold sums for. Threads share out the panels, so each weight is read by one.
#pragma once

#include "common/thread_pool.h"
#include "model/cpu/activations.h"
#include "model/cpu/amx_product.h"
#include "model/cpu/formats.h"
#include "model/cpu/int8_product.h"
#include "model/cpu/quantized_product.h"

namespace tokenrace::model {

// The start of a thread's share of the weights: no more than its second-level cache holds well.
inline Prefetch first_weights(const Matrix& matrix, int thread, int threads) {
  constexpr int64_t kBytes = 128 << 10;
  Prefetch weights;
  with_panels(matrix, [&](const auto& panels) {
    const Range own = share_of(panels.count, thread, threads);
    const auto first = reinterpret_cast<uintptr_t>(panels.slice(own.first, 0).parts.first);
    const int64_t bytes = (own.end - own.first) * panels.slices_each * panels.kPartBytes;
    weights = {first, first + std::min(bytes, kBytes / panels.kPlanes), panels.plane_bytes,
               panels.kPlanes};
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
  const Matrix* matrix;
  int64_t rows;
  Rows in, out;
  int64_t activation = kIdentity;
  bool adds = false;
  float scale = 1, softcap = 0;
  const float* row_scales = nullptr;  // in place of `scale`
  bool has_gates = false;             // in `out`, for the values that this matrix gives

  // A slice of a row, in the order of the matrix's columns.
  template <int kCount>
  TOKENRACE_APART const float* reordered(const float* row, int64_t first,
                                         float (&room)[kCount]) const {
    for (int64_t k = first; k < std::min(first + kCount, matrix->inputs); ++k) {
      room[k - first] = row[matrix->column_order[k / 32] * 32 + k % 32];
    }
    return room;
  }

  // Takes the sums of a panel's outputs, from `column` on, for some rows from `first` on.
  TOKENRACE_APART void finish(const Floats (*sums)[2], const Line<float>& biases, int64_t first,
                              int64_t count, int64_t column) const {
    for (int64_t i = 0, row = first; i < count; ++i, ++row) {
      const Floats low = sums[i][0] + biases.vector(0), high = sums[i][1] + biases.vector(1);
      if (matrix->is_gated) {
        write(row, column, gated(activation, low, high));
        continue;
      }
      for (int64_t half = 0, at = column; half < 2; ++half, at += kLanes) {
        const Floats x = half ? high : low;
        write(row, at,
              has_gates ? gated(activation, load_some(out[row] + at, matrix->outputs - at), x)
                        : activated(activation, x));
      }
    }
  }

  TOKENRACE_INLINE void write(int64_t row, int64_t column, Floats x) const {
    x *= row_scales ? row_scales[row] : scale;
    if (softcap != 0) x = capped(x, softcap);
    write_some(out[row] + column, x, matrix->outputs - column, adds);
  }
};

constexpr int64_t kLeastTiles = 4;  // of a block: enough to be worth fetching the weights for

// These two are enough for any product. AMX needs the most: 6 bytes an input, 32 rows a tile, and
// 3 KB after the last row.
inline int64_t block_bytes(const Matrix& matrix, int64_t rows) {
  const int64_t whole =
      rows * divide_up(matrix.inputs, Int8Slice::kInputs) * Int8Slice::kInputs * 6;
  return std::min<int64_t>(whole, 1 << 20) + (3 << 10);
}

inline int64_t linear_scratch_bytes(const Matrix& matrix, int64_t rows) {
  const int64_t block = block_bytes(matrix, rows);
  if (block <= VectorProduct::kBlockBytes) return block;
  int64_t panels = 0;  // the same in any format
  for (auto* each = &matrix; each; each = each->rest) panels += Panels<Int8Slice>(*each).count;
  return block + panels * std::min(rows + 32, kLeastTiles * 32) * sizeof(Line<float>);
}

// It goes through the inputs in blocks that stay in the second-level cache. A sum that spans
// several waits in memory between them, which changes no bit.
template <class Product>
class Linear {
  using Inputs = typename Product::Inputs;
  using Slice = typename Product::Slice;
  using Sums = Floats[2];

 public:
  Linear(const LinearCall& call, void* scratch)
      : call_(call),
        panels_(*call.matrix),
        height_(evenly(call.rows, Product::kMostRows, Product::kRowsTogether)),
        rows_each_(evenly(call.rows, tiles_each() * height_, height_)),
        slices_each_(
            evenly(panels_.slices_each, kBlockInputs / std::min(rows_each_, call.rows), 1)),
        inputs_(static_cast<Inputs*>(scratch)),
        waiting_(reinterpret_cast<Sums*>(static_cast<char*>(scratch) +
                                         block_bytes(*call.matrix, call.rows))) {}

  // `next` is the matrix of the following linear step, or null.
  void run(ThreadPool& pool, const Matrix* next) const {
    for (int64_t row = 0; row < call_.rows; row += rows_each_) {
      for (int64_t slice = 0; slice < panels_.slices_each; slice += slices_each_) {
        const Block block{row, std::min(rows_each_, call_.rows - row), slice,
                          std::min(slices_each_, panels_.slices_each - slice)};
        const bool is_last = is_at_end(block) && row + block.rows == call_.rows;
        run(block, pool, is_last ? next : nullptr);
      }
    }
  }

 private:
  static constexpr int64_t kBlockInputs = Product::kBlockBytes / sizeof(Inputs);
  static constexpr int64_t kLeadBytes = 512;

  struct Block {
    int64_t first_row, rows, first_slice, slices;
  };

  // The size of the fewest equal parts of up to `most`, as a multiple of `unit`.
  static int64_t evenly(int64_t total, int64_t most, int64_t unit) {
    return divide_up(total, divide_up(total, most) * unit) * unit;
  }

  int64_t tiles_each() const {
    return std::max(kBlockInputs / (height_ * panels_.slices_each), kLeastTiles);
  }

  bool is_at_end(const Block& block) const {
    return block.first_slice + block.slices == panels_.slices_each;
  }

  void run(const Block& block, ThreadPool& pool, const Matrix* next) const {
    const int64_t tiles = divide_up(block.rows, height_);
    pool.run(tiles, [&](int64_t tile, int) { lay_out(block, tile * height_); });
    const auto multiply_panel = [this, block, tiles](int64_t panel, int) {
      [[maybe_unused]] const typename Product::Registers registers(block.rows);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        multiply(block, tile * height_, panel, lookahead(block, tile, tiles));
      }
    };
    pool.run(panels_.count, multiply_panel, [next](int thread, int threads) {
      return next ? first_weights(*next, thread, threads) : Prefetch{};
    });
  }

  // A tile's inputs lie slice by slice, in the order in which the product reads them.
  TOKENRACE_APART void lay_out(const Block& block, int64_t top) const {
    const int64_t height = std::min(height_, block.rows - top);
    for (int64_t i = 0; i < height; ++i) {
      Inputs* to = inputs_ + top * block.slices + i;
      const float* from = call_.in[block.first_row + top + i];
      for (int64_t slice = 0; slice < block.slices; ++slice, to += height) {
        const int64_t k = (block.first_slice + slice) * Slice::kInputs;
        float room[Slice::kInputs];
        to->set(call_.matrix->column_order ? call_.reordered(from, k, room) : from + k,
                call_.matrix->inputs - k);
      }
    }
  }

  // One tile fetches just ahead of itself. Several fetch a part of the next panel each, so that
  // memory is busy all the time.
  Lookahead lookahead(const Block& block, int64_t tile, int64_t tiles) const {
    constexpr int64_t kPart = Panels<Slice>::kPartBytes;
    if (tiles == 1 && block.slices == panels_.slices_each) return {kLeadBytes, 0};
    return {(panels_.slices_each + block.slices * tile / tiles) * kPart,
            kPart - divide_up(kPart, tiles)};
  }

  TOKENRACE_APART void multiply(const Block& block, int64_t top, int64_t panel,
                                Lookahead ahead) const {
    const int64_t height = std::min(height_, block.rows - top), row = block.first_row + top;
    const Line<float>& biases = panels_.biases(panel);
    const int64_t column = panel * panels_.outputs_each;
    Sums finished[Product::kMostRows];
    Sums* const waiting = waiting_ + panel * rows_each_ + top;
    Sums* const sums = is_at_end(block) ? finished : waiting;
    if (is_at_end(block)) {
      Lookahead{0, 0}.fetch(biases);
      for (int64_t i = 0; i < height; ++i) {  // another core often holds these lines
        const auto out = reinterpret_cast<uintptr_t>(call_.out[row + i] + column);
        for (size_t at = 0; at < panels_.outputs_each * sizeof(float); at += kLineBytes) {
          prefetch_near(out + at);
        }
      }
    }
    const Slice slice = panels_.slice(panel, block.first_slice);
    const Inputs* const inputs = inputs_ + top * block.slices;
    const Sums* const start = block.first_slice ? waiting : nullptr;
    if constexpr (Product::kTakesAnyRows) {
      Product::multiply(height, slice, block.slices, inputs, ahead, start, sums);
    } else {
      with_constant<Product::kMostRows>(height, [&](auto rows) {
        Product::template multiply<rows()>(slice, block.slices, inputs, ahead, start, sums);
      });
    }
    if (is_at_end(block)) call_.finish(sums, biases, row, height, column);
  }

  const LinearCall call_;
  const Panels<Slice> panels_;
  const int64_t height_, rows_each_, slices_each_;  // of a tile, and of a block
  Inputs* const inputs_;
  Sums* const waiting_;
};

inline void run_product(const LinearCall& call, const Pass& pass, void* scratch, ThreadPool& pool,
                        const Matrix* next) {
  const int64_t format = call.matrix->format;
#ifdef TOKENRACE_HAS_AMX_PRODUCT
  if (format == kPairedBfloat16) return Linear<AmxProduct>(call, scratch).run(pool, next);
#endif
  if (format == kInt8) {
    return with_dot<Int8Slice::kZero>(pass.may_use_vnni, [&](auto* dot) {
      Linear<Int8Product<std::decay_t<decltype(*dot)>>>(call, scratch).run(pool, next);
    });
  }
  if (format >= kFirstGgml) {
    return with_ggml_type(format, [&](auto x) {
      using Type = decltype(x);
      with_dot<Type::kZero>(pass.may_use_vnni, [&](auto* dot) {
        Linear<QuantizedProduct<Type, std::decay_t<decltype(*dot)>>>(call, scratch).run(pool, next);
      });
    });
  }
  with_element(format,
               [&](auto x) { Linear<FloatProduct<decltype(x)>>(call, scratch).run(pool, next); });
}

// Gates that lie apart from their values wait in `out`, since a gated activation leaves a lone
// number as it is.
inline void linear(LinearCall call, const Pass& pass, void* scratch, ThreadPool& pool,
                   const Matrix* next) {
  for (; call.matrix->rest; call.matrix = call.matrix->rest) {
    run_product(call, pass, scratch, pool, call.matrix->rest);
    call.has_gates = call.activation >= kSwiglu;
    if (!call.has_gates) call.out.first += call.matrix->outputs;
  }
  run_product(call, pass, scratch, pool, next);
}

}  // namespace tokenrace::model

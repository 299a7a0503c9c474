// Copies a checkpoint's rows into panels.
#pragma once

#include "common/thread_pool.h"
#include "model/cpu/matrix.h"

namespace tokenrace::model {

// A slice at a time for a panel's worth of rows, so that what is written stays in the cache.
template <class Element, class Slice>
void pack_rows(const Panels<Slice>& panels, const Source& source, Range rows) {
  for (int64_t row = rows.first, count; row < rows.end; row += count) {
    const int64_t number = source.first + row, output = number % panels.matrix.outputs;
    const int64_t panel = panels.panel_of(number), lane = panels.lane_of(number);
    count = std::min({rows.end - row, panels.outputs_each - output % panels.outputs_each,
                      panels.matrix.outputs - output});
    for (int64_t slice = 0; slice < panels.slices_each; ++slice) {
      const int64_t first = slice * Slice::kInputs;
      const int64_t inputs = std::min<int64_t>(Slice::kInputs, panels.matrix.inputs - first);
      for (int64_t i = 0; i < count; ++i) {
        const Element* from = static_cast<const Element*>(source.data) +
                              (row + i) * source.row_stride + first * source.column_stride;
        Element gathered[Slice::kInputs];
        if (inputs < Slice::kInputs || source.column_stride != 1) {
          for (int64_t k = 0; k < Slice::kInputs; ++k) {
            gathered[k] = k < inputs ? from[k * source.column_stride] : Element{};
          }
          from = gathered;
        }
        panels.slice(panel, slice).set(lane + i, from);
      }
    }
    for (int64_t i = 0; source.bias && i < count; ++i) {
      panels.biases(panel).set(lane + i, source.bias[row + i]);
    }
  }
}

// The source has the matrix's type of number, unless that is int8.
inline void pack(const Matrix& matrix, const Source& source, Range rows) {
  if (matrix.format == kPairedBfloat16) {
    return pack_rows<Bfloat16>(Panels<PairSlice>(matrix), source, rows);
  }
  with_element(source.format, [&](auto x) {
    using Element = decltype(x);
    if (matrix.format == kInt8) return pack_rows<Element>(Panels<Int8Slice>(matrix), source, rows);
    pack_rows<Element>(Panels<FloatSlice<Element>>(matrix), source, rows);
  });
}

}  // namespace tokenrace::model

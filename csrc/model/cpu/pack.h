// Copies a checkpoint's rows into panels.
#pragma once

#include "common/thread_pool.h"
#include "model/cpu/formats.h"
#include "model/cpu/int4.h"

namespace tokenrace::model {

// Calls set(row, first input, panel, lane) for each kInputs of each row. It takes a panel's worth
// of rows at a time, so that what is written stays in the cache.
template <int kInputs, class Slice, class Set>
void pack_rows(const Panels<Slice>& panels, const Source& source, Range rows, const Set& set) {
  for (int64_t row = rows.first, count; row < rows.end; row += count) {
    const int64_t number = source.first + row, output = number % panels.matrix.outputs;
    const int64_t panel = panels.panel_of(number), lane = panels.lane_of(number);
    count = std::min({rows.end - row, panels.outputs_each - output % panels.outputs_each,
                      panels.matrix.outputs - output});
    for (int64_t first = 0; first < panels.matrix.inputs; first += kInputs) {
      for (int64_t i = 0; i < count; ++i) set(row + i, first, panel, lane + i);
    }
    for (int64_t i = 0; source.bias && i < count; ++i) {
      panels.biases(panel).set(lane + i, source.bias[row + i]);
    }
  }
}

// Some numbers of a row side by side, with zeros past its end.
template <class Element, int kCount>
const Element* gather(const Source& source, int64_t row, int64_t first, int64_t inputs,
                      Element (&room)[kCount]) {
  const Element* from = static_cast<const Element*>(source.data) + row * source.row_stride +
                        first * source.column_stride;
  if (first + kCount <= inputs && source.column_stride == 1) return from;
  for (int64_t k = 0; k < kCount; ++k) {
    room[k] = first + k < inputs ? from[k * source.column_stride] : Element{};
  }
  return room;
}

template <class Element, class Slice>
void pack_numbers(const Panels<Slice>& panels, const Source& source, Range rows) {
  const auto set = [&](int64_t row, int64_t first, int64_t panel, int lane) {
    Element room[Slice::kInputs];
    const Element* weights = gather(source, row, first, panels.matrix.inputs, room);
    panels.slice(panel, first / Slice::kInputs).set(lane, weights);
  };
  pack_rows<Slice::kInputs>(panels, source, rows, set);
}

// read(row, first input, fields) gives a block.
template <class Type, class Read>
void pack_blocks(const Matrix& matrix, const Source& source, Range rows, const Read& read) {
  using Slice = QuantizedSlice<Type>;
  const Panels<Slice> panels(matrix);
  constexpr int kInputs = kSlicesOfUnit * Slice::kInputs,
                kGroupsOfBlock = Type::kSize / Type::kGroup;
  const auto set = [&](int64_t row, int64_t first, int64_t panel, int lane) {
    Slice slice = panels.slice(panel, first / Slice::kInputs);
    const uint64_t groups =
        divide_up(std::min<int64_t>(kInputs, matrix.inputs - first), Type::kGroup);
    typename Type::Fields block;
    for (uint64_t group = 0; group < groups; ++group) {
      if (group % kGroupsOfBlock == 0) read(row, first + group * Type::kGroup, block);
      slice.set(lane, group % Slice::kGroups, block, group % kGroupsOfBlock);
      if ((group + 1) % Slice::kGroups == 0) slice.advance();
    }
  };
  pack_rows<kInputs>(panels, source, rows, set);
}

// The source has the matrix's format, or else floats that are rounded to int8 or to Q4_0.
inline void pack(const Matrix& matrix, const Source& source, Range rows) {
  if (source.format >= kFirstGgml) {
    return with_ggml_type(source.format, [&](auto x) {
      using Type = decltype(x);
      pack_blocks<Type>(matrix, source, rows, [&](int64_t row, int64_t first, auto& block) {
        const char* own = static_cast<const char*>(source.data) + row * source.row_stride;
        reinterpret_cast<const Type*>(own)[static_cast<uint64_t>(first) / Type::kSize].read(block);
      });
    });
  }
  if (matrix.format == kPairedBfloat16) {
    return pack_numbers<Bfloat16>(Panels<PairSlice>(matrix), source, rows);
  }
  if (matrix.format >= kFirstGgml) {
    return pack_blocks<Q4_0>(matrix, source, rows, [&](int64_t row, int64_t first, auto& block) {
      Floats weights[Q4_0::kSize / kLanes];
      with_element(source.format, [&](auto x) {
        decltype(x) room[Q4_0::kSize];
        const auto* from = gather(source, row, first, matrix.inputs, room);
        for (int i = 0; i < Q4_0::kSize; i += kLanes) weights[i / kLanes] = load(from + i);
      });
      round_to_int4(weights, block);
    });
  }
  with_element(source.format, [&](auto x) {
    using Element = decltype(x);
    if (matrix.format == kInt8) {
      return pack_numbers<Element>(Panels<Int8Slice>(matrix), source, rows);
    }
    pack_numbers<Element>(Panels<FloatSlice<Element>>(matrix), source, rows);
  });
}

}  // namespace tokenrace::model

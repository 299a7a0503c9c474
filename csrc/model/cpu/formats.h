// From a matrix's format, which is a number, to its types.
#pragma once

#include "model/cpu/quantized_slice.h"

namespace tokenrace::model {

template <class Visit>
void with_element(int64_t format, const Visit& visit) {
  if (format == kFloat16) return visit(Float16{});
  if (format == kBfloat16) return visit(Bfloat16{});
  visit(float{});
}

template <class Visit>
void with_ggml_type(int64_t format, const Visit& visit) {
  with_constant<std::tuple_size_v<GgmlTypes>>(format - kFirstGgml + 1, [&](auto place) {
    visit(std::tuple_element_t<place() - 1, GgmlTypes>{});
  });
}

template <class Visit>
void with_panels(const Matrix& matrix, const Visit& visit) {
  if (matrix.format == kInt8) return visit(Panels<Int8Slice>(matrix));
  if (matrix.format == kPairedBfloat16) return visit(Panels<PairSlice>(matrix));
  if (matrix.format >= kFirstGgml) {
    return with_ggml_type(matrix.format,
                          [&](auto x) { visit(Panels<QuantizedSlice<decltype(x)>>(matrix)); });
  }
  with_element(matrix.format, [&](auto x) { visit(Panels<FloatSlice<decltype(x)>>(matrix)); });
}

}  // namespace tokenrace::model

// How weights lie in memory. A panel is two vectors of outputs, so a product never adds across
// lanes. It takes its inputs a slice at a time. Each slice has 16 parts, and part i of one slice
// after another lies in plane i: a core reads 16 streams far faster than one. All padding is zero.
#pragma once

#include <cmath>
#include <utility>

#include "model/cpu/lanes.h"
#include "model/cpu/step.h"

namespace tokenrace::model {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kPlanes = 16;

// A number for each output of a panel.
template <class Element>
struct Line {
  Element elements[kPanelWidth];

  // The two vectors of bfloat16 alternate, so that a shift widens one and a mask the other.
  static constexpr bool kAlternates = std::is_same_v<Element, Bfloat16>;
  static int place(int lane) { return kAlternates ? lane % kLanes * 2 + lane / kLanes : lane; }

  TOKENRACE_INLINE Floats vector(int half) const {
    if constexpr (kAlternates) {
      const auto pairs = load_as<Unsigneds>(elements);
      return (Floats)(half ? pairs & 0xFFFF0000 : pairs << 16);
    } else {
      return load(elements + half * kLanes);
    }
  }
  float get(int lane) const { return to_float(elements[place(lane)]); }
  void set(int lane, Element x) { elements[place(lane)] = x; }
};

template <class Part>
struct Parts {
  char* first;
  int64_t plane_bytes;

  Part& operator[](int plane) const {
    return *reinterpret_cast<Part*>(first + plane * plane_bytes);
  }

  // The first part, after which the next is first.
  TOKENRACE_INLINE const Part& take() {
    asm("" : "+r"(first));  // or the compiler keeps an offset for each plane, on the stack
    return *reinterpret_cast<const Part*>(std::exchange(first, first + plane_bytes));
  }
};

// Weights as the checkpoint has them.
template <class Element>
struct FloatSlice {
  using Part = Line<Element>;
  static constexpr int kInputs = kPlanes, kStepBytes = 0;
  Parts<Part> parts;

  FloatSlice(Parts<Part> parts, char*) : parts(parts) {}
  void advance() { parts.first += sizeof(Part); }

  float get(int lane, int input) const { return parts[input].get(lane); }
  void set(int lane, const Element* weights) const {
    for (int input = 0; input < kInputs; ++input) parts[input].set(lane, weights[input]);
  }
};

// The same bfloat16 weights, with two of an output side by side, as AMX takes them.
struct PairSlice {
  using Part = Bfloat16[kPanelWidth][2];
  static constexpr int kInputs = 2 * kPlanes, kStepBytes = 0;
  Parts<Part> parts;

  PairSlice(Parts<Part> parts, char*) : parts(parts) {}
  void advance() { parts.first += sizeof(Part); }

  float get(int lane, int input) const { return to_float(parts[input / 2][lane][input % 2]); }
  void set(int lane, const Bfloat16* weights) const {
    for (int pair = 0; pair < kPlanes; ++pair)
      std::memcpy(parts[pair][lane], weights + 2 * pair, 4);
  }
};

// The largest magnitude of some numbers, or NaN if one is not finite.
template <int kCount>
TOKENRACE_INLINE float reach_of(const Floats (&x)[kCount]) {
  Ints most{};  // as integers, NaN lies above infinity
  for (const Floats each : x) most = (Ints)magnitude(each) > most ? (Ints)magnitude(each) : most;
  return at_least(splat(0x1.fffffep127f), (Floats)most) == (1u << kLanes) - 1
             ? largest_lane((Floats)most)
             : NAN;
}

// x / step to the nearest integer, for a result within 127 of 0. Ties go to even.
TOKENRACE_INLINE Ints steps_of(Floats x, float step) {
  if (!(step >= 0x1p-126f)) return Ints{};
  constexpr float kRounder = 0x1.8p23f;
  return (Ints)(x * (1 / step) + kRounder) - (Ints)splat(kRounder);
}

using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

// Each output's weights as multiples of a step of its own, from -127 to 127.
struct Int8Slice {
  using Part = uint8_t[kPanelWidth][4];
  static constexpr int kInputs = 4 * kPlanes, kStepBytes = sizeof(Line<Bfloat16>);
  static constexpr int kZero = 128;  // the processor multiplies unsigned bytes by signed ones
  Parts<Part> parts;
  Line<Bfloat16>* steps;

  Int8Slice(Parts<Part> parts, char* steps)
      : parts(parts), steps(reinterpret_cast<Line<Bfloat16>*>(steps)) {}
  void advance() { parts.first += sizeof(Part), ++steps; }

  float get(int lane, int input) const {
    return (parts[input / 4][lane][input % 4] - kZero) * steps->get(lane);
  }
  template <class Element>
  void set(int lane, const Element* weights) const {
    Floats x[kInputs / kLanes];
    for (int i = 0; i < kInputs / kLanes; ++i) x[i] = load(weights + i * kLanes);
    const float least = reach_of(x) / 127;
    steps->set(lane, Bfloat16((load_as<uint32_t>(&least) + 0xFFFF) >> 16));  // rounded up
    const float step = steps->get(lane);
    for (int i = 0; i < kInputs / kLanes; ++i) {
      const auto bytes = __builtin_convertvector(steps_of(x[i], step) - kZero, LaneBytes);
      for (int quad = 0; quad < kLanes / 4; ++quad) {
        std::memcpy(parts[i * kLanes / 4 + quad][lane], (const char*)&bytes + 4 * quad, 4);
      }
    }
  }
};

// A matrix's memory holds its planes, then its biases, and then any steps.
template <class Slice>
struct Panels {
  static constexpr int64_t kPartBytes = sizeof(typename Slice::Part);

  explicit Panels(const Matrix& matrix)
      : matrix(matrix),
        outputs_each(matrix.is_gated ? kLanes : kPanelWidth),
        count(divide_up(matrix.outputs, outputs_each)),
        slices_each(divide_up(matrix.inputs, Slice::kInputs)),
        // An odd multiple of 256, so that the planes fall in different sets of the caches.
        plane_bytes((divide_up(count * slices_each * kPartBytes, 256) | 1) * 256),
        steps_start(kPlanes * plane_bytes + count * sizeof(Line<float>)) {}

  const Matrix& matrix;
  const int64_t outputs_each, count, slices_each, plane_bytes, steps_start;

  int64_t bytes() const { return steps_start + count * slices_each * Slice::kStepBytes; }
  Line<float>& biases(int64_t panel) const {
    return reinterpret_cast<Line<float>*>(matrix.panels + kPlanes * plane_bytes)[panel];
  }
  Slice slice(int64_t panel, int64_t number) const {
    const int64_t before = panel * slices_each + number;
    return {{matrix.panels + before * kPartBytes, plane_bytes},
            matrix.panels + steps_start + before * Slice::kStepBytes};
  }

  // Where a row of the checkpoint lies. A gate and its value take one lane of either vector.
  int64_t panel_of(int64_t row) const { return row % matrix.outputs / outputs_each; }
  int lane_of(int64_t row) const {
    return row % matrix.outputs % outputs_each + row / matrix.outputs * kLanes;
  }
};

template <class Visit>
void with_element(int64_t format, const Visit& visit) {
  if (format == kFloat16) return visit(Float16{});
  if (format == kBfloat16) return visit(Bfloat16{});
  visit(float{});
}

template <class Visit>
void with_panels(const Matrix& matrix, const Visit& visit) {
  if (matrix.format == kInt8) return visit(Panels<Int8Slice>(matrix));
  if (matrix.format == kPairedBfloat16) return visit(Panels<PairSlice>(matrix));
  with_element(matrix.format, [&](auto x) { visit(Panels<FloatSlice<decltype(x)>>(matrix)); });
}

}  // namespace tokenrace::model

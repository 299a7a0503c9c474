// How weights lie in memory. A panel is two vectors of outputs, so a product never adds across
// lanes. It takes its inputs a slice at a time. It has up to 16 parts, and part i of one slice
// after another lies in plane i: a core reads many streams far faster than one. All padding is
// zero.
#pragma once

#include <cmath>
#include <utility>

#include "model/cpu/byte_inputs.h"
#include "model/cpu/step.h"

namespace tokenrace::model {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kSlicesOfUnit = 4;  // that make one of ggml's superblocks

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
    } else if constexpr (sizeof(Element) == 1) {
      const Ints x = ints_of(load_as<LaneBytes>(elements + half * kLanes));
      if constexpr (std::is_same_v<Element, int8_t>) return __builtin_convertvector(x, Floats);
      const Ints exponents = x & 255;  // the lowest two give subnormal numbers
      return (Floats)(exponents < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23);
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

// Where a slice's scales lie, and the units of its panel's first superblock.
struct Scales {
  char *own, *first_units;
  int64_t slice;
};

// Weights as the checkpoint has them.
template <class Element>
struct FloatSlice {
  using Part = Line<Element>;
  static constexpr int kPlanes = 16, kInputs = kPlanes, kScaleBytes = 0, kUnitBytes = 0;
  Parts<Part> parts;

  FloatSlice(Parts<Part> parts, const Scales&) : parts(parts) {}
  void advance() { parts.first += sizeof(Part); }

  void read(int lane, float* weights) const {
    for (int input = 0; input < kInputs; ++input) weights[input] = parts[input].get(lane);
  }
  void set(int lane, const Element* weights) const {
    for (int input = 0; input < kInputs; ++input) parts[input].set(lane, weights[input]);
  }
};

// The same bfloat16 weights, with two of an output side by side, as AMX takes them.
struct PairSlice {
  using Part = Bfloat16[kPanelWidth][2];
  static constexpr int kPlanes = 16, kInputs = 2 * kPlanes, kScaleBytes = 0, kUnitBytes = 0;
  Parts<Part> parts;

  PairSlice(Parts<Part> parts, const Scales&) : parts(parts) {}
  void advance() { parts.first += sizeof(Part); }

  void read(int lane, float* weights) const {
    for (int i = 0; i < kInputs; ++i) weights[i] = to_float(parts[i / 2][lane][i % 2]);
  }
  void set(int lane, const Bfloat16* weights) const {
    for (int pair = 0; pair < kPlanes; ++pair)
      std::memcpy(parts[pair][lane], weights + 2 * pair, 4);
  }
};

// Each output's weights as multiples of a step of its own, from -127 to 127.
struct Int8Slice {
  using Part = uint8_t[kPanelWidth][4];
  static constexpr int kPlanes = 16, kInputs = 4 * kPlanes;
  static constexpr int kScaleBytes = sizeof(Line<Bfloat16>), kUnitBytes = 0;
  static constexpr int kZero = 128;  // the processor multiplies unsigned bytes by signed ones
  Parts<Part> parts;
  Line<Bfloat16>* steps;

  Int8Slice(Parts<Part> parts, const Scales& at)
      : parts(parts), steps(reinterpret_cast<Line<Bfloat16>*>(at.own)) {}
  void advance() { parts.first += sizeof(Part), ++steps; }

  void read(int lane, float* weights) const {
    const float step = steps->get(lane);
    for (int i = 0; i < kInputs; ++i) weights[i] = (parts[i / 4][lane][i % 4] - kZero) * step;
  }
  template <class Element>
  void set(int lane, const Element* weights) const {
    Floats x[kInputs / kLanes];
    for (int i = 0; i < kInputs / kLanes; ++i) x[i] = load(weights + i * kLanes);
    const float least = reach_of(x) / 127;
    steps->set(lane, Bfloat16((load_as<uint32_t>(&least) + 0xFFFF) >> 16));  // rounded up
    const float step = steps->get(lane);
    for (int i = 0; i < kInputs / kLanes; ++i) {
      const auto bytes = bytes_of(steps_of(x[i], step)) ^ INT8_MIN;  // adds kZero
      for (int quad = 0; quad < kLanes / 4; ++quad) {
        std::memcpy(parts[i * kLanes / 4 + quad][lane], (const char*)&bytes + 4 * quad, 4);
      }
    }
  }
};

// A matrix's memory holds its planes, then its biases, and then any scales and units.
template <class Slice>
struct Panels {
  static constexpr int64_t kPartBytes = sizeof(typename Slice::Part);
  static constexpr int64_t kPlanes = Slice::kPlanes;

  explicit Panels(const Matrix& matrix)
      : matrix(matrix),
        outputs_each(matrix.is_gated ? kLanes : kPanelWidth),
        count(divide_up(matrix.outputs, outputs_each)),
        slices_each(divide_up(matrix.inputs, Slice::kInputs)),
        // An odd multiple of 256, so that the planes fall in different sets of the caches.
        plane_bytes((divide_up(count * slices_each * kPartBytes, 256) | 1) * 256),
        scales_start(kPlanes * plane_bytes + count * sizeof(Line<float>)),
        units_start(scales_start + count * slices_each * Slice::kScaleBytes),
        unit_bytes_each(divide_up(slices_each, kSlicesOfUnit) * Slice::kUnitBytes) {}

  const Matrix& matrix;
  const int64_t outputs_each, count, slices_each, plane_bytes;
  const int64_t scales_start, units_start, unit_bytes_each;

  int64_t bytes() const { return units_start + count * unit_bytes_each; }
  Line<float>& biases(int64_t panel) const {
    return reinterpret_cast<Line<float>*>(matrix.panels + kPlanes * plane_bytes)[panel];
  }
  Slice slice(int64_t panel, int64_t number) const {
    const int64_t before = panel * slices_each + number;
    return {{matrix.panels + before * kPartBytes, plane_bytes},
            {matrix.panels + scales_start + before * Slice::kScaleBytes,
             matrix.panels + units_start + panel * unit_bytes_each, number}};
  }

  // Where a row of the checkpoint lies. A gate and its value take one lane of either vector.
  int64_t panel_of(int64_t row) const { return row % matrix.outputs / outputs_each; }
  int lane_of(int64_t row) const {
    return row % matrix.outputs % outputs_each + row / matrix.outputs * kLanes;
  }
};

}  // namespace tokenrace::model

// Raw feature values in device memory. gbdist/backends/cuda/matrix.py fills in the record.
#pragma once

#include "common/elementary.h"

namespace gbdist {

enum ValueType : i32 {
  kFloat32,
  kFloat64,
  kFloat16,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
};

GBDIST_INLINE double from_half(u16 bits) {
  const i32 exponent = (bits >> 10) & 31, fraction = bits & 1023;
  const double size = exponent == 31  ? (fraction ? not_a_number() : infinity())
                      : exponent == 0 ? fraction * 0x1p-24
                                      : (fraction + 1024) * power_of_two(exponent - 25);
  return bits >> 15 ? -size : size;
}

template <typename T>
GBDIST_INLINE T element(const void* values, i64 index) {
  return static_cast<const T*>(values)[index];
}

struct RawMatrix {
  const void* values;
  const i64* rows;        // If not null, which rows of a dense `values` these are.
  const i64* row_starts;  // Not null for a sparse matrix, which is in CSR form.
  const i32* cell_columns;
  i64 row_stride;  // In elements.
  i64 column_stride;
  i64 n_rows;
  i32 n_columns;
  i32 type;

  GBDIST_INLINE double stored(i64 index) const {
    if (type == kFloat32) return element<float>(values, index);
    if (type == kFloat64) return element<double>(values, index);
    switch (type) {
      case kFloat16:
        return from_half(element<u16>(values, index));
      case kInt8:
        return element<signed char>(values, index);
      case kInt16:
        return element<short>(values, index);
      case kInt32:
        return element<i32>(values, index);
      case kInt64:
        return static_cast<double>(element<i64>(values, index));
      case kUint8:
        return element<u8>(values, index);
      case kUint16:
        return element<u16>(values, index);
      case kUint32:
        return element<u32>(values, index);
      default:
        return static_cast<double>(element<u64>(values, index));
    }
  }

  GBDIST_INLINE double at(i64 row, i32 column) const {
    if (!row_starts) return stored((rows ? rows[row] : row) * row_stride + column * column_stride);
    for (i64 low = row_starts[row], high = row_starts[row + 1]; low < high;) {
      const i64 middle = (low + high) / 2;
      if (cell_columns[middle] == column) return stored(middle);
      if (cell_columns[middle] < column) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return 0.0;
  }
};

}  // namespace gbdist

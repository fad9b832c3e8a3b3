// Large arrays from mmap. They start as zeros, use huge pages where Linux allows, take memory only
// where they are touched, and return all of it to the system when they are destroyed.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <new>
#include <utility>

#include "common/portable.h"

namespace gbdist {

template <typename T>
class Buffer {
 public:
  Buffer() = default;

  // Vector loops may run up to kSlack bytes past the end.
  explicit Buffer(i64 size) : size_(size), mapped_(bytes_for(size) + kHugePage) {
    mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    const auto start = reinterpret_cast<std::uintptr_t>(mapping_) + kHugePage - 1;
    data_ = reinterpret_cast<T*>(start / kHugePage * kHugePage);
    madvise(data_, size * sizeof(T), MADV_HUGEPAGE);
  }

  // Uses another's memory, which must outlive it and have `bytes_for(size)` bytes.
  Buffer(void* memory, i64 size) : data_(static_cast<T*>(memory)), size_(size) {}

  static i64 bytes_for(i64 size) { return size * sizeof(T) + kSlack; }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(mapping_, other.mapping_);
    std::swap(mapped_, other.mapped_);
    return *this;
  }

  ~Buffer() {
    if (mapping_) munmap(mapping_, mapped_);
  }

  // Makes room for `size` elements. The contents are lost if it has to grow.
  T* reserve(i64 size) {
    if (size > size_ || !data_) *this = Buffer(larger(size, 2 * size_));
    return data_;
  }

  T* data() const { return data_; }
  i64 size() const { return size_; }
  T& operator[](i64 index) const { return data_[index]; }

 private:
  static constexpr std::size_t kHugePage = 2 << 20;
  static constexpr std::size_t kSlack = 128;

  T* data_ = nullptr;
  i64 size_ = 0;
  void* mapping_ = nullptr;
  std::size_t mapped_ = 0;
};

inline i64 divide_up(i64 amount, i64 unit) { return (amount + unit - 1) / unit; }

}  // namespace gbdist

// The one runtime function that lowered kernels call. conda-forge's MLIR comes without its runtime library.
#include <stdint.h>
#include <string.h>

typedef struct {
  char *allocation, *start;
  int64_t offset;
  int64_t sizes_then_strides[];
} Memref;

typedef struct {
  int64_t rank;
  Memref *memref;
} Unranked;

void memrefCopy(int64_t element_bytes, Unranked *from, Unranked *to) {
  const int64_t rank = from->rank;
  const Memref *source = from->memref, *target = to->memref;
  const int64_t *sizes = source->sizes_then_strides;
  int64_t count = 1;
  for (int64_t axis = 0; axis < rank; axis++) count *= sizes[axis];

  for (int64_t element = 0; element < count; element++) {
    int64_t read = source->offset, write = target->offset, rest = element;
    for (int64_t axis = 0; axis < rank; rest /= sizes[axis++]) {
      read += rest % sizes[axis] * source->sizes_then_strides[rank + axis];
      write += rest % sizes[axis] * target->sizes_then_strides[rank + axis];
    }
    memcpy(target->start + write * element_bytes, source->start + read * element_bytes, element_bytes);
  }
}

// Compiles the code between VIT_BEGIN_TARGET and VIT_END_TARGET for a wider instruction set.
//
// The linker keeps one copy of each inline function, so a wide copy could end up on a CPU that lacks its instructions.
// Two rules prevent that: shared headers are included here, before any target begins, and everything inside a target
// is in an anonymous namespace.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels.h"
#include "scratch.h"

#define VIT_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define VIT_BEGIN_TARGET(features) \
  VIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define VIT_END_TARGET VIT_PRAGMA(clang attribute pop)
#else
#define VIT_BEGIN_TARGET(features) VIT_PRAGMA(GCC push_options) VIT_PRAGMA(GCC target(features))
#define VIT_END_TARGET VIT_PRAGMA(GCC pop_options)
#endif

// Compiles the code between VIT_BEGIN_TARGET and VIT_END_TARGET for a wider instruction set.
//
// The linker keeps one copy of each inline function, so a wide copy could end up on a CPU that lacks its instructions.
// Two rules prevent that: shared headers are included here, before any target begins, and everything inside a target
// is in an anonymous namespace.
#pragma once

#ifdef __x86_64__
// gcc 12.2 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "attention_tasks.h"
#include "kernels.h"
#include "scratch.h"

#define VIT_PRAGMA(text) _Pragma(#text)
// An array stays in registers only if every loop over it is unrolled.
#define VIT_UNROLLED_FOR VIT_PRAGMA(GCC unroll 16) for
// One function that holds all of a kernel's loops, and so has a name in a profile or a disassembly.
#define VIT_KERNEL [[gnu::flatten, gnu::noinline]]

#ifdef __clang__
#define VIT_BEGIN_TARGET(features) \
  VIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define VIT_END_TARGET VIT_PRAGMA(clang attribute pop)
#else
#define VIT_BEGIN_TARGET(features) VIT_PRAGMA(GCC push_options) VIT_PRAGMA(GCC target(features))
#define VIT_END_TARGET VIT_PRAGMA(GCC pop_options)
#endif

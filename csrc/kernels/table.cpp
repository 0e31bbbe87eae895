// Compiled once for each instruction set, which DFLASH2_ISA names.
#include "attention.h"
#include "gated_delta.h"
#include "matmul.h"
#include "moe.h"
#include "probe.h"
#include "rowwise.h"

#define DFLASH2_QUOTE(name) #name
#define DFLASH2_NAME(name) DFLASH2_QUOTE(name)

namespace dflash2 {

constexpr Kernels DFLASH2_ISA = {
    DFLASH2_NAME(DFLASH2_ISA),
    kPanel,
    kFormats.entries,
    kFormats.kCount,
    {linear_items, linear, linear_stream},
    {swiglu_items, swiglu, swiglu_stream},
    by_rows<Route, route, 4>(),
    {one_item, sort_choices},
    by_rows<Dispatch, dispatch, 2>(),
    {expert_items, expert_matmul},
    by_rows<Combine, combine, 1>(),
    {quantise_items, quantise},
    by_rows<Gather, gather, 2>(),
    by_rows<TakeRows, take_row, 1>(),
    by_rows<Matrix, touch_panel, 1>(),
    by_rows<Repack, repack, kPanel>(),
    by_width<RmsNorm, rms_norm>(),
    {soft_cap_items, soft_cap},
    by_rows<Rotation, rotation, 16>(),
    by_rows<Rotate, rotate, 2>(),
    by_rows<Convolve, convolve, 4>(),
    by_rows<TopK, top_k, 1>(),
    by_rows<PairScores, pair_scores, 1>(),
    {store_items, store_rows},
    by_rows<Keep, keep_path, 16>(),
    {attend_items, attend},
    by_width<Gate, gate>(),
    {recur_items, recur},
    {advance_items, advance},
    by_rows<Probe, probe, 4>(),
};

#if defined(DFLASH2_avx512)
constexpr Kernels avx512bf16 = [] {
  Kernels kernels = avx512;
  kernels.name = "avx512bf16";
  ++kernels.format_count;
  return kernels;
}();
#endif

}  // namespace dflash2

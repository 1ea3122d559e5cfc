// Compiled once for each instruction set, into the namespace that EQUIDYN_ISA names.
#include "sorted.h"
#include "wide_filter.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
void solve_in(const Problem& problem, int threads) {
  if (!problem.weight) sample<T>(problem, threads);
  else if (has_wide_filter(problem)) convolve_wide<T>(problem, threads);
  else Convolution<T>(problem, threads).run();
}

void solve(const Problem& problem, int threads) {
  problem.is_double ? solve_in<double>(problem, threads) : solve_in<float>(problem, threads);
}

}  // namespace equidyn::EQUIDYN_ISA

// Compiled once for each instruction set, into the namespace that EQUIDYN_ISA names.
#include "convolution.h"
#include "sampler.h"

namespace equidyn::EQUIDYN_ISA {

void solve(const Problem& problem, int threads) {
  if (problem.weight)
    problem.is_double ? Convolution<double>(problem, threads).run()
                      : Convolution<float>(problem, threads).run();
  else problem.is_double ? Sampler<double>(problem, threads).run() : Sampler<float>(problem, threads).run();
}

}  // namespace equidyn::EQUIDYN_ISA

// The top-k of each row as a kernel of its own, with a block for each row. Macro: BLOCK, its threads.
#include "select.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, 1024 / BLOCK) dsa_select(const __grid_constant__ Selection p) {
  extern __shared__ SelectionMemory memory[];
  Team<BLOCK, 0>{memory[0]}.select_rows(p);
}

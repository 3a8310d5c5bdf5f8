// For test_arm.py: packs and multiplies one matrix, in a file of memory whose pointers were made for a fixed address.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "kernels.h"

using namespace ledgerserve;

int main(int, char** arguments) {
  void* address = reinterpret_cast<void*>(std::atoll(arguments[2]));
  const int file = open(arguments[1], O_RDWR), rows = std::atoi(arguments[3]);
  if (mmap(address, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != address) return 1;
  Op op = *static_cast<Op*>(address);
  const Source source = *reinterpret_cast<Source*>(static_cast<Op*>(address) + 1);
  const Kernels& kernels = *portable_kernels();
  Pool pool(2);
  kernels.pack(pool, source, op.matrix);
  // All rows at once, and then the first 1, 2 and so on. Each result follows the one before.
  for (int count = 0; count < rows; op.result.data = op.result[count ? count : rows], ++count) {
    kernels.linear(pool, op, count ? count : rows, nullptr);
  }
}

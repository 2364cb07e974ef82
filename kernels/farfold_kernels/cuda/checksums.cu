// Computes the CRC-32 of each predictor's codes, as zlib does. The grid is (segments of a column, predictors).
//
// A CRC is a polynomial remainder over GF(2). Each thread computes the remainder of one segment and multiplies it by
// x^n, where n is the number of bits after the segment. These products can be added in any order.
#include "warp.cuh"

struct ChecksumArgs {
  const u16* column_codes;  // (predictors, rows)
  u32* checksums;           // (predictors), initially with all bits set
  int row_count;
  int rows_per_thread;
};

constexpr u32 POLYNOMIAL_ONE = 0x80000000u;  // the coefficient of x^0 is the highest bit

// Multiplies by x, modulo the CRC-32 polynomial.
DEVICE u32 multiply_by_x(u32 polynomial) { return polynomial >> 1 ^ (polynomial & 1 ? 0xEDB88320u : 0); }

// Multiplies two polynomials, modulo the CRC-32 polynomial.
DEVICE u32 multiply_polynomials(u32 left, u32 right) {
  u32 product = 0;
  while (left) {
    product ^= left & POLYNOMIAL_ONE ? right : 0;
    left <<= 1;
    right = multiply_by_x(right);
  }
  return product;
}

extern "C" __global__ void compute_column_checksums(const ChecksumArgs args) {
  i64 row = get_thread_index() * args.rows_per_thread;
  if (row >= args.row_count) return;
  u32 remainder = row ? 0 : 0xFFFFFFFFu;
  for (int remaining_count = args.rows_per_thread; remaining_count && row < args.row_count; remaining_count--) {
    remainder ^= args.column_codes[(i64)blockIdx.y * args.row_count + row];
    for (int bit = 0; bit < 16; bit++) remainder = multiply_by_x(remainder);
    row++;
  }
  u32 power = POLYNOMIAL_ONE >> 16;  // x^16 shifts by one code
  for (i64 exponent = args.row_count - row; exponent; exponent >>= 1) {
    if (exponent & 1) remainder = multiply_polynomials(remainder, power);
    power = multiply_polynomials(power, power);
  }
  atomicXor(args.checksums + blockIdx.y, remainder);
}

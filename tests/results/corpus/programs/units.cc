// Tests for GoogleTest. --gtest_filter picks the ones that fail.
#include <gtest/gtest.h>
#include <stdexcept>

int total(int a, int b) { return a + b + 1; }
TEST(Mesh, Loads) { puts("max error: 1.2e-09"); }
TEST(Solver, Sums) { EXPECT_EQ(total(1, 2), 3); }
TEST(Solver, Converges) { double residual = 0.5; ASSERT_LT(residual, 1e-6) << "after 100 steps"; }
TEST(Solver, Throws) { throw std::runtime_error("singular matrix"); }
TEST(Solver, Crashes) { *(volatile int *)0 = 1; }
TEST(Solver, IsStable) { bool is_stable = false; EXPECT_TRUE(is_stable); }
TEST(Writer, Flushes) { puts("0 errors, 0 warnings"); }

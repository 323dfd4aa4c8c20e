"""What follows a verdict: publishing, promotion, the failure issue and bisection."""

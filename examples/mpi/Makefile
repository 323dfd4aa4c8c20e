CC = mpicc
CFLAGS = -O2 -Wall
LDLIBS = -lm

pi: pi.o

#include <cassert>
#include <stdexcept>

int main(int argc, char **argv) {
    if (argv[1][0] == 't') throw std::runtime_error("bad shape");
    assert(argc == 9);
}

// The one file in which the cells differ.
#include <dlib/md5.h>

#include <iostream>

int main() { std::cout << dlib::md5(std::to_string(CELL_CUDA + CELL_NCCL)); }

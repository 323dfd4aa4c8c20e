cmake_minimum_required(VERSION 3.21)
project(square C)
add_executable(square square.c)

enable_testing()
foreach(number RANGE 1 4)
  add_test(NAME square_of_${number} COMMAND sh ${CMAKE_SOURCE_DIR}/check.sh $<TARGET_FILE:square> ${number})
endforeach()

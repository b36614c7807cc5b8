# llama-cpp-python always turns on llama.cpp's "common" library, which slmgate never loads and which is slow to compile.
# CMake reads this file at the start of each project, where the variable hides that setting.
set(LLAMA_BUILD_COMMON OFF)

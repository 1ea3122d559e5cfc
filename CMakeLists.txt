cmake_minimum_required(VERSION 3.20)
project(equidyn LANGUAGES CXX)

install(DIRECTORY configs DESTINATION equidyn)

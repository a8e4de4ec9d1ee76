"""The recipes read from this file which standard torch compiles extensions with: -std=c++20."""

// Masks with a bit for each cell, on which matrix NMS counts overlaps.
#pragma once

#include <cstdint>

namespace asap::cpu {

// Sets the bit of each of `size` cells that exceeds the threshold, in (size + 63) / 64 words.
// Gives their number and their sum.
void pack_mask(const float* cells, int64_t size, float threshold, uint64_t* words, float& area,
               float& sum);

// Fills one row of a (masks, masks) matrix: how many bits its mask shares with each later one of
// its label, and 0 for the others.
void count_overlaps(const uint64_t* words, int64_t masks, int64_t words_each, const int64_t* labels,
                    int64_t row, float* shared);

}  // namespace asap::cpu

// The ten rounds of Philox4x32 (Salmon et al., 2011), for one counter or for a vector of them.
// It is included once per instruction set, because a function can't be inlined across targets.
//
// `Lanes` says how to compute on 32-bit words that are held in the low half of 64-bit lanes. What
// the high halves hold does not matter.
template <typename Lanes, typename Word>
DROPCAST_PHILOX_INLINE void philox_rounds(Key key, Word& c0, Word& c1, Word& c2, Word& c3) {
  DROPCAST_UNROLL
  for (int round = 0; round < 10; ++round) {
    const Word product0 = Lanes::multiply(c0, 0xD2511F53U);
    const Word product1 = Lanes::multiply(c2, 0xCD9E8D57U);
    c0 = Lanes::mix(product1, c1, key.low);
    c2 = Lanes::mix(product0, c3, key.high);
    c1 = product1;
    c3 = product0;
    key.low += 0x9E3779B9U;
    key.high += 0xBB67AE85U;
  }
}

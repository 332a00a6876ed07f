//! The random numbers of RMM's benchmarks: C++'s `minstd_rand0` from seed 1, brought into a range
//! the way libstdc++'s `uniform_int_distribution` does it. Changing either changes every workload.

const MULTIPLIER: u64 = 16_807;
const MODULUS: u64 = (1 << 31) - 1;
/// The largest value of [`Minstd::draw`].
const LARGEST: u64 = MODULUS - 2;

pub(crate) struct Minstd {
    state: u64,
}

impl Minstd {
    pub fn new() -> Self {
        Self { state: 1 }
    }

    /// Uniform in `0..bound`, where `bound` is not 0.
    pub fn below(&mut self, bound: u64) -> u64 {
        loop {
            let candidate = if bound <= LARGEST {
                self.draw() / (LARGEST / bound)
            } else {
                // One draw is too narrow, so it becomes the low digit of a two-digit number.
                let base = LARGEST + 1;
                let high = self.below(bound.div_ceil(base));
                high * base + self.draw()
            };
            if candidate < bound {
                return candidate;
            }
        }
    }

    fn draw(&mut self) -> u64 {
        self.state = self.state * MULTIPLIER % MODULUS;
        self.state - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ten_thousandth_state_is_the_one_that_the_cpp_standard_requires() {
        let mut rng = Minstd::new();
        for _ in 0..10_000 {
            rng.draw();
        }
        assert_eq!(rng.state, 1_043_618_065);
    }
}

//! Property tests that play a lying device. Each access to shared memory checks its bounds, so a
//! stray one would be a panic here.

mod registers;
mod rings;

//! Which queues are whose.

use std::ops::Range;

/// The Java client's default, so that a group can migrate one instance at a time: members in order
/// take contiguous blocks, and the first ones take one more.
pub(crate) fn block(queues: usize, members: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (queues / members) + index.min(queues % members);
    start(index)..start(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_those_of_the_java_client() {
        let all =
            |queues, members| (0..members).map(|index| block(queues, members, index)).collect::<Vec<_>>();
        assert_eq!(all(8, 3), [0..3, 3..6, 6..8]);
        assert_eq!(all(4, 2), [0..2, 2..4]);
        assert_eq!(all(2, 3), [0..1, 1..2, 2..2]);
    }
}

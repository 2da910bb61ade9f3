//! Datagrams on their way, and which of them can cross the kernel as one.

/// The most datagrams that every supported kernel takes in one message.
const MOST_SEGMENTS: usize = 64;
/// What fits behind the headers of either IP version.
const MOST_BYTES: usize = 65535 - 48;

/// One datagram of a known conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram<Data> {
    pub conversation: u32,
    pub ttl: u8,
    pub tos: u8,
    pub data: Data,
}

impl<Data> Datagram<Data> {
    pub fn with<Other>(&self, data: Other) -> Datagram<Other> {
        Datagram { conversation: self.conversation, ttl: self.ttl, tos: self.tos, data }
    }
}

/// The datagrams in a message that may stand for several. An empty one is still one.
pub fn segments(data: &[u8], segment: Option<u16>) -> impl Iterator<Item = &[u8]> {
    let size = segment.map_or(data.len(), usize::from).max(1);
    data.chunks(size).chain(data.is_empty().then_some(data))
}

/// Splits datagrams into runs that segmentation offload reproduces exactly: same
/// conversation and markings, equal sizes of at most `largest`, but for a shorter last.
pub fn runs<'a, 'b>(
    mut rest: &'a [Datagram<&'b [u8]>],
    largest: impl Fn(u32) -> usize,
) -> impl Iterator<Item = &'a [Datagram<&'b [u8]>]> {
    std::iter::from_fn(move || {
        let first = rest.first()?;
        let size = first.data.len();
        let most =
            if size == 0 || size > largest(first.conversation) { 1 } else { MOST_SEGMENTS.min(MOST_BYTES / size) };
        let mut count = 1;
        while count < most
            && rest[count - 1].data.len() == size
            && rest
                .get(count)
                .is_some_and(|next| next.with(()) == first.with(()) && (1..=size).contains(&next.data.len()))
        {
            count += 1;
        }
        let run;
        (run, rest) = rest.split_at(count);
        Some(run)
    })
}

/// The segment size to state for a run, if it has more than one datagram.
pub fn segment_size(run: &[Datagram<&[u8]>]) -> Option<u16> {
    run.get(1).and_then(|_| u16::try_from(run[0].data.len()).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(datagrams: &[(u32, usize)]) -> Vec<usize> {
        let zeroes = [0; 2000];
        let datagrams: Vec<_> = (datagrams.iter())
            .map(|&(conversation, size)| Datagram { conversation, ttl: 64, tos: 0, data: &zeroes[..size] })
            .collect();
        runs(&datagrams, |_| 1472).map(<[_]>::len).collect()
    }

    #[test]
    fn a_run_ends_where_boundaries_would_be_lost() {
        assert_eq!(lengths(&[(0, 100), (0, 100), (0, 50), (0, 50)]), [3, 1]);
        assert_eq!(lengths(&[(0, 50), (0, 100)]), [1, 1]);
        assert_eq!(lengths(&[(0, 100), (1, 100)]), [1, 1]);
        assert_eq!(lengths(&[(0, 100), (0, 0), (0, 0)]), [1, 1, 1]);
        assert_eq!(lengths(&[(0, 1473), (0, 1473)]), [1, 1]);
    }

    #[test]
    fn a_run_fits_one_message() {
        assert_eq!(lengths(&[(0, 1400); 64]), [46, 18]);
        assert_eq!(lengths(&[(0, 10); 65]), [64, 1]);
    }

    #[test]
    fn an_empty_message_is_one_datagram() {
        assert_eq!(segments(&[], None).count(), 1);
        assert_eq!(segments(&[0; 5], Some(2)).map(<[_]>::len).collect::<Vec<_>>(), [2, 2, 1]);
    }
}

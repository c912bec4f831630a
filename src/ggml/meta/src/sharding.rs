//! Which device holds which part of a tensor.

use std::ops::Range;
use std::sync::Arc;

/// A stretch of an axis or of memory that one device holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub device: usize,
    pub len: usize,
}

/// Runs that follow each other. A device stores its own one after another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runs(Vec<Run>);

/// Drops empty runs, and joins neighbours on one device.
impl FromIterator<Run> for Runs {
    fn from_iter<I: IntoIterator<Item = Run>>(runs: I) -> Self {
        let mut joined: Vec<Run> = Vec::new();
        for run in runs.into_iter().filter(|run| run.len > 0) {
            match joined.last_mut() {
                Some(last) if last.device == run.device => last.len += run.len,
                _ => joined.push(run),
            }
        }
        Self(joined)
    }
}

impl Runs {
    pub fn iter(&self) -> impl Iterator<Item = Run> + Clone {
        self.0.iter().copied()
    }

    pub fn total(&self) -> usize {
        self.iter().map(|run| run.len).sum()
    }

    pub fn share(&self, device: usize) -> usize {
        self.iter().filter(|run| run.device == device).map(|run| run.len).sum()
    }

    /// Where a device's share starts, if it is in one piece.
    pub fn start_of(&self, device: usize) -> Option<usize> {
        let is_one_piece = self.iter().filter(|run| run.device == device).count() <= 1;
        is_one_piece.then(|| self.iter().take_while(|run| run.device != device).map(|run| run.len).sum())
    }

    /// Stretched or shrunk to another total, if no boundary falls inside an element.
    pub fn scaled(&self, total: usize) -> Option<Self> {
        let old = self.total();
        let scale = |run: Run| (run.len * total).is_multiple_of(old).then(|| Run { len: run.len * total / old, ..run });
        self.iter().map(scale).collect()
    }

    /// Repeated up to a multiple of its total.
    pub fn tiled(&self, total: usize) -> Option<Self> {
        total
            .is_multiple_of(self.total())
            .then(|| self.iter().cycle().take(total / self.total() * self.0.len()).collect())
    }

    /// The first `total` positions.
    pub fn head(&self, total: usize) -> Self {
        let cut = |left: &mut usize, run: Run| {
            let len = run.len.min(*left);
            *left -= len;
            Some(Run { len, ..run })
        };
        self.iter().scan(total, cut).collect()
    }
}

/// How a tensor is spread over the devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sharding {
    /// Each device holds all of it.
    Mirrored,
    /// It is the sum of what these devices hold, one bit each. With a single bit, that device alone holds it.
    Partial(u32),
    /// Each device holds a shard, along one axis.
    Sharded(Arc<Shards>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Shards {
    pub axis: usize,
    pub runs: Runs,
    /// The owners of the bytes, for a result whose parts are sharded in different ways. `axis` then only fixes shapes.
    pub irregular: Option<Runs>,
}

impl Sharding {
    pub fn along(axis: usize, runs: Runs) -> Self {
        match runs.0[..] {
            [] => Self::Mirrored,
            [Run { device, .. }] => Self::Partial(1 << device),
            _ => Self::Sharded(Arc::new(Shards { axis, runs, irregular: None })),
        }
    }

    /// The device that alone holds the tensor.
    pub fn only_device(&self) -> Option<usize> {
        if let Self::Partial(devices) = self {
            devices.is_power_of_two().then(|| devices.trailing_zeros() as usize)
        } else {
            None
        }
    }

    /// Whether a device has a part of the tensor.
    pub fn includes(&self, device: usize) -> bool {
        match self {
            Self::Mirrored => true,
            Self::Partial(devices) => devices & (1 << device) != 0,
            Self::Sharded(shards) => shards.runs.share(device) > 0,
        }
    }

    /// The shape of a device's part.
    pub fn shape_on(&self, device: usize, mut ne: [usize; 4]) -> [usize; 4] {
        if let Self::Sharded(shards) = self {
            ne[shards.axis] = shards.runs.share(device);
        }
        ne
    }
}

/// An array in memory, in any unit. For a quantized tensor, an element is a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    pub element: usize,
    pub ne: [usize; 4],
    pub nb: [usize; 4],
    pub offset: usize,
}

/// The owner of each position in a contiguous tensor's memory: runs that repeat.
pub struct Ownership {
    runs: Vec<PeriodRun>,
    period: usize,
    /// Each device's share of the period.
    shares: Vec<usize>,
}

/// A run within one period.
struct PeriodRun {
    range: Range<usize>,
    device: usize,
    /// Where it starts in its device's share of the period.
    local_start: usize,
}

/// Where a device's part of a view starts in its memory, and its stride there along the axis.
#[derive(Clone, Copy)]
struct Start {
    offset: usize,
    stride: usize,
}

/// By device, for those that have a part.
type Starts = Vec<Option<Start>>;

/// Positions that lie side by side on one device.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The first position.
    pub start: usize,
    pub len: usize,
    pub device: usize,
    /// In the device's memory.
    pub offset: usize,
}

impl Ownership {
    pub fn new(runs: &Runs, n_devices: usize) -> Self {
        let mut this = Self { runs: Vec::new(), period: 0, shares: vec![0; n_devices] };
        for Run { device, len } in runs.iter() {
            let range = this.period..this.period + len;
            this.runs.push(PeriodRun { range, device, local_start: this.shares[device] });
            this.period += len;
            this.shares[device] += len;
        }
        this
    }

    /// The piece from a position to the end of its run.
    fn at(&self, position: usize) -> Piece {
        let n_periods = position / self.period;
        let within = position % self.period;
        let run = &self.runs[self.runs.partition_point(|run| run.range.end <= within)];
        let offset = n_periods * self.shares[run.device] + run.local_start + within - run.range.start;
        Piece { start: position, len: run.range.end - within, device: run.device, offset }
    }

    /// A range, cut at the end of each run.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Piece> {
        let piece_at = move |start: usize| {
            let piece = (start < range.end).then(|| self.at(start))?;
            Some(Piece { len: piece.len.min(range.end - start), ..piece })
        };
        std::iter::successors(piece_at(range.start), move |piece| piece_at(piece.start + piece.len))
    }

    /// The runs along `axis` of a view from `offset` on.
    /// Each step along the axis covers `extent`, which must stay on one device.
    fn walk(&self, view: Strided, axis: usize, offset: usize, extent: usize) -> Option<(Runs, Starts)> {
        let len = view.ne[axis];
        let stride = view.nb[axis];
        /// What is known so far of a device's part.
        #[derive(Clone)]
        struct Part {
            offset: usize,
            stride: Option<usize>,
            n_steps: usize,
        }
        let mut parts: Vec<Option<Part>> = vec![None; self.shares.len()];
        let mut runs = Vec::new();
        let mut index = 0;
        while index < len {
            let piece = self.at(offset + index * stride);
            let count =
                piece.len.checked_sub(extent)?.checked_div(stride).map_or(len, |more| more + 1).min(len - index);
            let part = parts[piece.device].get_or_insert(Part { offset: piece.offset, stride: None, n_steps: 0 });
            let implied_strides =
                [(count > 1).then_some(stride), (piece.offset - part.offset).checked_div(part.n_steps)];
            for local_stride in implied_strides.into_iter().flatten() {
                let is_even = *part.stride.get_or_insert(local_stride) == local_stride
                    && part.offset + part.n_steps * local_stride == piece.offset;
                if !is_even {
                    return None;
                }
            }
            part.n_steps += count;
            runs.push(Run { device: piece.device, len: count });
            index += count;
        }
        let start_of = |part: Part| Start { offset: part.offset, stride: part.stride.unwrap_or(stride) };
        Some((runs.into_iter().collect(), parts.into_iter().map(|part| part.map(start_of)).collect()))
    }

    /// The sharding of a view, and each device's part of it. `None` unless its owners depend on one dimension alone,
    /// and each part is evenly spaced in its device's memory.
    pub fn view(&self, view: Strided) -> Option<(Sharding, Vec<Option<Strided>>)> {
        // A dimension that steps over whole periods meets the same owners each time.
        let is_periodic = |dim: usize| view.nb[dim].is_multiple_of(self.period);
        let mut free: Vec<usize> = (0..4).filter(|&dim| view.ne[dim] > 1 && !is_periodic(dim)).collect();
        free.sort_by_key(|&dim| view.nb[dim]);

        // The innermost dimensions stay in the first run. The one that leaves it is the axis.
        let room = self.at(view.offset).len;
        let mut extent = view.element;
        let mut n_inner = 0;
        for &dim in &free {
            let wider = extent + (view.ne[dim] - 1) * view.nb[dim];
            if wider > room {
                break;
            }
            extent = wider;
            n_inner += 1;
        }
        let axis = free.get(n_inner).copied();
        let outer = free.get(n_inner + 1..).unwrap_or_default();
        let walk = |offset| match axis {
            Some(axis) => self.walk(view, axis, offset, extent),
            None => self.walk(Strided { ne: [1; 4], ..view }, 0, offset, extent),
        };

        let (runs, starts) = walk(view.offset)?;
        let part = |(device, start): (usize, &Option<Start>)| {
            let Start { offset, stride } = (*start)?;
            let scale = |dim: usize| {
                if is_periodic(dim) { view.nb[dim] / self.period * self.shares[device] } else { view.nb[dim] }
            };
            let mut part = Strided { offset, nb: std::array::from_fn(scale), ..view };
            if let Some(axis) = axis {
                part.ne[axis] = runs.share(device);
                part.nb[axis] = stride;
            }
            Some(part)
        };
        let mut parts: Vec<_> = starts.iter().enumerate().map(part).collect();

        // The dimensions beyond it must find the same runs at every step, evenly spaced on each device.
        let n_steps: usize = outer.iter().map(|&dim| view.ne[dim]).product();
        for step in 1..n_steps {
            let mut indices = [0; 4];
            let mut rest = step;
            for &dim in outer {
                indices[dim] = rest % view.ne[dim];
                rest /= view.ne[dim];
            }
            let distance = |nb: [usize; 4]| (0..4).map(|dim| indices[dim] * nb[dim]).sum::<usize>();
            // The first step along a dimension gives each device's stride for it.
            let is_first_step = indices.iter().sum::<usize>() == 1;
            let (_, other_starts) = walk(view.offset + distance(view.nb)).filter(|(other, _)| *other == runs)?;
            for (part, Start { offset, stride }) in parts.iter_mut().flatten().zip(other_starts.into_iter().flatten()) {
                if is_first_step && let Some(dim) = indices.iter().position(|&index| index == 1) {
                    part.nb[dim] = offset.checked_sub(part.offset)?;
                }
                if offset != part.offset + distance(part.nb) || axis.is_some_and(|axis| stride != part.nb[axis]) {
                    return None;
                }
            }
        }
        Some((Sharding::along(axis.unwrap_or(0), runs), parts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(runs: &[(usize, usize)]) -> Runs {
        runs.iter().map(|&(device, len)| Run { device, len }).collect()
    }

    fn array(ne: [usize; 4], nb: [usize; 4], offset: usize) -> Strided {
        Strided { element: 1, ne, nb, offset }
    }

    /// Rows of queries, keys and values, with heads of 4, each part divided between two devices.
    fn fused() -> Ownership {
        Ownership::new(&runs(&[(0, 8), (1, 8), (0, 4), (1, 4), (0, 4), (1, 4)]), 2)
    }

    #[test]
    fn a_part_of_fused_rows_is_sharded_by_heads() {
        let (sharding, parts) = fused().view(array([4, 2, 5, 1], [1, 4, 32, 160], 16)).unwrap();
        assert_eq!(sharding, Sharding::along(1, runs(&[(0, 1), (1, 1)])));
        assert_eq!(parts, [Some(array([4, 1, 5, 1], [1, 4, 16, 80], 8)); 2]);
    }

    #[test]
    fn a_view_inside_one_run_lies_on_one_device() {
        let (sharding, parts) = fused().view(array([4, 3, 1, 1], [1, 32, 96, 96], 32 + 12)).unwrap();
        assert_eq!(
            (sharding.only_device(), parts),
            (Some(1), vec![None, Some(array([4, 3, 1, 1], [1, 16, 48, 48], 16 + 4))])
        );
    }

    #[test]
    fn an_outer_dimension_may_step_between_segments() {
        let (sharding, parts) = fused().view(array([4, 2, 2, 1], [1, 4, 8, 32], 16)).unwrap();
        assert_eq!(sharding, Sharding::along(1, runs(&[(0, 1), (1, 1)])));
        assert_eq!(parts[1], Some(array([4, 1, 2, 1], [1, 4, 4, 16], 8)));
    }

    #[test]
    fn a_view_whose_owners_depend_on_two_dimensions_has_no_sharding() {
        assert!(fused().view(array([8, 4, 1, 1], [1, 8, 32, 32], 0)).is_none());
        assert!(fused().view(array([3, 10, 1, 1], [1, 3, 32, 32], 0)).is_none());
    }
}

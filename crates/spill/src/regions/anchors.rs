//! One page of each spill file, mapped privately and never touched.
//!
//! Freezing a region needs a private mapping of its file, but the file has no name and no descriptor. `mremap` can grow
//! this page, the anchor, into such a mapping. A full second mapping would double the address space, which `ulimit -v`
//! limits.

use crate::sys::{self, Errno};
use core::ffi::c_int;
use core::ops::Range;

/// Each file has at least one region.
pub const MAX_FILES: usize = 11_000;

/// A private mapping of the one page at `offset` in a file.
#[derive(Clone, Copy)]
struct Page {
    address: usize,
    offset: usize,
}

impl Page {
    /// Moves on through the file by up to `max_bytes`, and gives a private mapping of what it has passed over.
    fn advance(&mut self, max_bytes: usize) -> Result<Range<usize>, Errno> {
        let (page, mut bytes) = (sys::page_bytes(), max_bytes);
        loop {
            // SAFETY: nothing else knows of this page.
            match unsafe { sys::call(sys::MREMAP, [self.address, page, bytes + page, sys::MREMAP_MAYMOVE as usize]) } {
                Ok(start) => {
                    *self = Self { address: start + bytes, offset: self.offset + bytes };
                    return Ok(start..start + bytes);
                }
                // Near the limit on address space, the file is taken in smaller pieces.
                Err(sys::ENOMEM) if bytes > page => bytes = (bytes / 2).next_multiple_of(page),
                Err(errno) => return Err(errno),
            }
        }
    }

    /// # Safety
    /// The range is a shared mapping of this file from `offset`, which is not before this page.
    unsafe fn freeze(&mut self, range: &Range<usize>, offset: usize, protection: c_int) -> Result<(), Errno> {
        // SAFETY: each piece is new, and reads as the range does up to the moment at which it takes its place.
        unsafe {
            while self.offset < offset {
                let skipped = self.advance(offset - self.offset)?;
                sys::unmap(skipped.start, skipped.len());
            }
            while self.offset < offset + range.len() {
                let done = self.offset - offset;
                let piece = self.advance(range.len() - done)?;
                sys::move_mapping(piece.start, range.start + done, piece.len(), protection)
                    .inspect_err(|_| sys::unmap(piece.start, piece.len()))?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Anchor {
    /// Every region that still needs the anchor begins at or after this page.
    page: Page,
    regions: usize,
}

/// Where a shared region lies in its file.
#[derive(Clone, Copy)]
pub struct Place {
    anchor: usize,
    offset: usize,
}

pub struct Anchors([Anchor; MAX_FILES]);

impl Anchors {
    pub const EMPTY: Self = Self([Anchor { page: Page { address: 0, offset: 0 }, regions: 0 }; MAX_FILES]);

    pub fn add(&mut self, fd: c_int) -> Result<Place, Errno> {
        let anchor = self.0.iter().position(|it| it.regions == 0).ok_or(sys::ENOMEM)?;
        let address = sys::map(sys::page_bytes(), 0, sys::MAP_PRIVATE | sys::MAP_NORESERVE, fd)?;
        self.0[anchor] = Anchor { page: Page { address, offset: 0 }, regions: 1 };
        Ok(Place { anchor, offset: 0 })
    }

    /// For the second part of a region that is cut after this many bytes.
    pub fn split(&mut self, place: Place, bytes: usize) -> Place {
        self.0[place.anchor].regions += 1;
        Place { offset: place.offset + bytes, ..place }
    }

    pub fn release(&mut self, place: Place) {
        let anchor = &mut self.0[place.anchor];
        anchor.regions -= 1;
        if anchor.regions == 0 {
            // SAFETY: nothing else knows of this page.
            unsafe { sys::unmap(anchor.page.address, sys::page_bytes()) };
        }
    }

    /// Puts a private mapping in the place of a shared one. The place must be released then, whatever the result.
    ///
    /// # Safety
    /// The range is the region that lies at that place.
    pub unsafe fn freeze(&mut self, place: Place, range: &Range<usize>, protection: c_int) -> Result<(), Errno> {
        let anchor = &mut self.0[place.anchor].page;
        // SAFETY: the caller's.
        unsafe {
            if anchor.offset == place.offset {
                return anchor.freeze(range, place.offset, protection);
            }
            // An earlier part of the file may still need the anchor, so leave it in place and advance a second page.
            let mut ahead = *anchor;
            anchor.address = ahead.advance(sys::page_bytes())?.start;
            let result = ahead.freeze(range, place.offset, protection);
            sys::unmap(ahead.address, sys::page_bytes());
            result
        }
    }
}

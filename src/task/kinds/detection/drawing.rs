//! Boxes on an image, each with its class and its confidence.

use std::convert::Infallible;

use embedded_graphics::mono_font::MonoTextStyleBuilder;
use embedded_graphics::mono_font::iso_8859_1::FONT_7X13_BOLD;
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use embedded_graphics::primitives::{PrimitiveStyle, Rectangle};
use embedded_graphics::text::{Baseline, Text};
use image::RgbImage;

use crate::task::Found;

/// Each is dark enough for white letters.
const COLOURS: [[u8; 3]; 8] = [
    [200, 30, 45],
    [0, 100, 200],
    [0, 130, 70],
    [190, 90, 0],
    [130, 50, 180],
    [0, 125, 140],
    [190, 30, 140],
    [100, 100, 0],
];
/// Lines and letters grow by a pixel for each time that an image's longer side has this many.
const SIDE_FOR_A_DOT: u32 = 1000;

/// Later ones cover earlier ones.
pub fn with_boxes<'a>(image: RgbImage, found: impl Iterator<Item = &'a Found>, names: &[String]) -> RgbImage {
    let mut canvas = Canvas { dot: image.width().max(image.height()).div_ceil(SIDE_FOR_A_DOT), image };
    for Found { bounds, class, confidence } in found {
        let ([left, top, right, bottom], [red, green, blue]) =
            (bounds.0.map(|at| (at / canvas.dot as f32) as i32), COLOURS[*class as usize % COLOURS.len()]);
        let (colour, label) = (Rgb888::new(red, green, blue), format!("{} {confidence:.2}", names[*class as usize]));
        let frame = Rectangle::with_corners(Point::new(left, top), Point::new(right, bottom));
        let Ok(()) = frame.into_styled(PrimitiveStyle::with_stroke(colour, 2)).draw(&mut canvas);
        let style = MonoTextStyleBuilder::new()
            .font(&FONT_7X13_BOLD)
            .text_color(Rgb888::WHITE)
            .background_color(colour)
            .build();
        let text = Text::with_baseline(&label, Point::zero(), style, Baseline::Top);
        let Size { width, height } = text.bounding_box().size;
        let corner = Point::new(left.min(canvas.size().width as i32 - width as i32), top - height as i32);
        let Ok(_) = text.translate(corner.component_max(Point::zero())).draw(&mut canvas);
    }
    canvas.image
}

struct Canvas {
    image: RgbImage,
    /// The side of what is drawn as one point, in pixels.
    dot: u32,
}

impl OriginDimensions for Canvas {
    fn size(&self) -> Size {
        Size::from(self.image.dimensions()) / self.dot
    }
}

impl DrawTarget for Canvas {
    type Color = Rgb888;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(&mut self, points: I) -> Result<(), Infallible> {
        let (whole, dot) = (self.bounding_box(), self.dot);
        for Pixel(Point { x, y }, colour) in points.into_iter().filter(|Pixel(point, _)| whole.contains(*point)) {
            for at in 0..dot * dot {
                self.image.put_pixel(
                    x as u32 * dot + at % dot,
                    y as u32 * dot + at / dot,
                    [colour.r(), colour.g(), colour.b()].into(),
                );
            }
        }
        Ok(())
    }
}

// The kernels for any processor.
#include "adam.h"
#include "codec.h"
#include "segments.h"

namespace msamp {

const Kernels kPortableKernels = {encode<Scalar>, decode<Scalar>, transcode<Scalar>, adam<Scalar>};

}  // namespace msamp

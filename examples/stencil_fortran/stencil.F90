! One step of diffusion on the inside of a cube, in tiles of TILE_I x TILE_J columns that each sweep along k.
module diffusion
  implicit none
contains
  subroutine diffuse(new, old, n, rate)
    integer, intent(in) :: n
    real(8), intent(in) :: old(0:n + 1, 0:n + 1, 0:n + 1), rate
    real(8), intent(out) :: new(n, n, n)
    integer :: i, j, k, first_i, first_j

    !$omp parallel do collapse(2) num_threads(THREADS) private(i, j, k)
    do first_j = 1, n, TILE_J
      do first_i = 1, n, TILE_I
        do k = 1, n
          do j = first_j, min(first_j + TILE_J - 1, n)
            !GCC$ unroll UNROLL
            do i = first_i, min(first_i + TILE_I - 1, n)
              new(i, j, k) = (1 - 6 * rate) * old(i, j, k) + rate * (old(i - 1, j, k) + old(i + 1, j, k) &
                + old(i, j - 1, k) + old(i, j + 1, k) + old(i, j, k - 1) + old(i, j, k + 1))
            end do
          end do
        end do
      end do
    end do
  end subroutine
end module
